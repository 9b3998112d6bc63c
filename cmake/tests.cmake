# One GoogleTest program, narrowgemm_tests. GoogleTest is the system's, or else is built from apt's
# sources, which a mirror can serve, or else from GitHub's.

find_package(GTest QUIET)
if(NOT GTest_FOUND)
  set(unpacked "${PROJECT_BINARY_DIR}/googletest")
  if(NOT EXISTS "${unpacked}/usr/src/googletest")
    execute_process(COMMAND sh "${CMAKE_CURRENT_LIST_DIR}/unpack_googletest.sh" "${unpacked}"
                    OUTPUT_QUIET ERROR_QUIET)
  endif()
  if(EXISTS "${unpacked}/usr/src/googletest")
    set(origin SOURCE_DIR "${unpacked}/usr/src/googletest")
  else()
    set(origin GIT_REPOSITORY https://github.com/google/googletest.git
               GIT_TAG v1.15.2 GIT_SHALLOW ON)
  endif()
  include(FetchContent)
  set(INSTALL_GTEST OFF CACHE BOOL "Install GoogleTest")
  set(BUILD_GMOCK OFF CACHE BOOL "Build GoogleMock")
  FetchContent_Declare(googletest ${origin} SYSTEM)
  FetchContent_MakeAvailable(googletest)
endif()

file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp tests/cpp/*.c)
add_executable(narrowgemm_tests ${test_sources})
target_link_libraries(narrowgemm_tests PRIVATE narrowgemm_objects GTest::gtest_main)
set_target_properties(narrowgemm_tests PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF LINKER_LANGUAGE CXX)
add_test(NAME narrowgemm_tests COMMAND narrowgemm_tests)
