# One GoogleTest program, narrowgemm_tests. GoogleTest is downloaded only if the system lacks it.

include(FetchContent)
set(INSTALL_GTEST OFF)
FetchContent_Declare(googletest
  GIT_REPOSITORY https://github.com/google/googletest.git
  GIT_TAG v1.15.2
  GIT_SHALLOW ON
  FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)

file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp tests/cpp/*.c)
add_executable(narrowgemm_tests ${test_sources})
target_link_libraries(narrowgemm_tests PRIVATE narrowgemm_objects GTest::gtest_main)
set_target_properties(narrowgemm_tests PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF LINKER_LANGUAGE CXX)
add_test(NAME narrowgemm_tests COMMAND narrowgemm_tests)
