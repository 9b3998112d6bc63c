# A wheel holds the libraries inside the Python package. Any other install is a CMake package.

if(SKBUILD)
  install(TARGETS narrowgemm narrowgemm_torch LIBRARY DESTINATION narrowgemm)
  return()
endif()

include(CMakePackageConfigHelpers)
set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/narrowgemm")
install(TARGETS narrowgemm EXPORT narrowgemm)
install(DIRECTORY include/narrowgemm TYPE INCLUDE)
install(EXPORT narrowgemm NAMESPACE narrowgemm:: FILE narrowgemmConfig.cmake
        DESTINATION "${package_dir}")
write_basic_package_version_file(narrowgemmConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES "${PROJECT_BINARY_DIR}/narrowgemmConfigVersion.cmake" DESTINATION "${package_dir}")
