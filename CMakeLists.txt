cmake_minimum_required(VERSION 3.25)
project(narrowgemm VERSION 0.1.0 LANGUAGES C CXX)

set(NG_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO to do so if nvcc is found")
set(NG_CUDA_ARCHITECTURES "80;90a" CACHE STRING
    "GPU architectures. Those without a suffix include PTX, and so serve all later GPUs")
option(NG_LINE_INFO "Keep source lines in device code, for profilers and sanitizers" OFF)
option(NG_WERROR "Treat warnings, register spills among them, as errors" OFF)
option(NG_TORCH "Build the PyTorch binding, against the torch of Python_EXECUTABLE" OFF)
option(NG_TESTS "Build the C++ tests" OFF)
option(NG_SM120_MODEL "For tests: add the SM120 kernel with a software model of its instruction" OFF)
option(NG_IN_PLACE "Put the libraries in python/narrowgemm/, for development" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NG_IN_PLACE)
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_SOURCE_DIR}/python/narrowgemm")
endif()

find_program(NG_CCACHE ccache)
if(NG_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${NG_CCACHE}")
endif()

include(GNUInstallDirs)
find_package(Threads REQUIRED)

# What all of the project's own code is compiled with. Without contraction, each step of host
# arithmetic rounds as it is written, whatever the processor.
add_library(narrowgemm_flags INTERFACE)
target_include_directories(narrowgemm_flags INTERFACE include src)
target_compile_options(narrowgemm_flags INTERFACE
  "$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-ffp-contract=off;$<$<BOOL:${NG_WERROR}>:-Werror>>")

# Objects, so that the tests reach the internals that the shared library hides.
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS
     src/core/*.cpp src/cpu/*.cpp src/cuda/*.cpp src/registry/*.cpp src/ops/*.cpp src/api/*.cpp)
add_library(narrowgemm_objects OBJECT ${host_sources})
target_link_libraries(narrowgemm_objects PUBLIC narrowgemm_flags Threads::Threads)
# Without masks, GCC vectorises the narrowing conversions only if it may compute both sides of a
# choice. No value changes.
file(GLOB cpu_sources CONFIGURE_DEPENDS src/cpu/*.cpp)
set_source_files_properties(${cpu_sources} PROPERTIES COMPILE_OPTIONS -fno-trapping-math)

include(cmake/cuda.cmake)
set_source_files_properties(src/core/build.cpp PROPERTIES COMPILE_DEFINITIONS
  "NG_VERSION=\"${PROJECT_VERSION}\";NG_ARCHITECTURES=\"${built_architectures}\"")

add_library(narrowgemm SHARED)
add_library(narrowgemm::narrowgemm ALIAS narrowgemm)
target_link_libraries(narrowgemm PRIVATE narrowgemm_objects)
target_include_directories(narrowgemm INTERFACE
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
  "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
set(exports "${PROJECT_SOURCE_DIR}/cmake/exports.map")
# nodelete, because the CPU kernels' threads never end.
target_link_options(narrowgemm PRIVATE "LINKER:--version-script=${exports},--no-undefined,-z,nodelete")
set_target_properties(narrowgemm PROPERTIES LINK_DEPENDS "${exports}" LINKER_LANGUAGE CXX)

if(NG_TORCH)
  include(cmake/torch.cmake)
endif()
if(NG_TESTS)
  enable_testing()
  include(cmake/tests.cmake)
endif()
include(cmake/install.cmake)
