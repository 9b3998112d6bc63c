# Adds the CUDA sources to narrowgemm_objects, and names what they serve in built_architectures.

set(built_architectures "")
set(use_cuda ${NG_CUDA})
if(NG_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    set(use_cuda OFF)
  endif()
endif()
if(NOT use_cuda)
  message(NOTICE "narrowgemm: this is a CPU-only build (nvcc was not found, or NG_CUDA is OFF)")
  return()
endif()

# Architectures are given for each file below, since the Hopper kernels exist for 90a alone.
set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.5)
  message(FATAL_ERROR "nvcc is ${CMAKE_CUDA_COMPILER_VERSION}; it should be 12.5 or later. "
                      "-DNG_CUDA=OFF gives a CPU-only build.")
endif()
if(CMAKE_VERSION VERSION_LESS 3.25.2) # It does not know that nvcc has C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()

string(REGEX MATCHALL "[^ ,;]+" architectures "${NG_CUDA_ARCHITECTURES}")
list(JOIN architectures " " built_architectures)
if(NOT built_architectures MATCHES "^[0-9]+a?( [0-9]+a?)*$")
  message(FATAL_ERROR "NG_CUDA_ARCHITECTURES is '${NG_CUDA_ARCHITECTURES}'; "
                      "it should be a list such as '80;90a'")
endif()
message(STATUS "narrowgemm: building CUDA kernels for ${built_architectures}")

set(portable_flags "")
foreach(architecture IN LISTS architectures)
  set(from "-gencode=arch=compute_${architecture}")
  list(APPEND portable_flags "${from},code=sm_${architecture}")
  if(NOT architecture MATCHES "a$")
    list(APPEND portable_flags "${from},code=compute_${architecture}")
  endif()
endforeach()

file(GLOB_RECURSE portable_sources CONFIGURE_DEPENDS src/cuda/*.cu)
file(GLOB_RECURSE sm90_sources CONFIGURE_DEPENDS src/cuda/sm90/*.cu)
set(sm120_source "${PROJECT_SOURCE_DIR}/src/cuda/sm120/native.cu")
list(REMOVE_ITEM portable_sources ${sm90_sources} ${sm120_source})
set(sm120_definitions "")
if(NG_SM120_MODEL)
  list(APPEND sm120_definitions NG_WITH_SM120_MODEL)
else()
  list(REMOVE_ITEM portable_sources "${PROJECT_SOURCE_DIR}/src/cuda/sm120/model.cu")
endif()
set(sm120_flags ${portable_flags})
list(FILTER sm120_flags INCLUDE REGEX "sm_12[01]a$")
if("120" IN_LIST architectures) # Its code serves these GPUs, but for the NVFP4 instruction.
  list(FILTER portable_flags EXCLUDE REGEX "sm_12[01]a$")
endif()
set_source_files_properties(${portable_sources} PROPERTIES COMPILE_OPTIONS "${portable_flags}")
target_sources(narrowgemm_objects PRIVATE ${portable_sources})
target_compile_definitions(narrowgemm_objects PUBLIC NG_WITH_CUDA)
if("90a" IN_LIST architectures)
  set_source_files_properties(${sm90_sources} PROPERTIES
                              COMPILE_OPTIONS "-gencode=arch=compute_90a,code=sm_90a")
  target_sources(narrowgemm_objects PRIVATE ${sm90_sources})
  target_compile_definitions(narrowgemm_objects PUBLIC NG_WITH_SM90)
endif()
if(sm120_flags)
  set_source_files_properties(${sm120_source} PROPERTIES COMPILE_OPTIONS "${sm120_flags}")
  target_sources(narrowgemm_objects PRIVATE ${sm120_source})
  list(APPEND sm120_definitions NG_WITH_SM120)
endif()
set_source_files_properties(src/cuda/sm120/gemm_kernels.cpp PROPERTIES
                            COMPILE_DEFINITIONS "${sm120_definitions}")

set(nvcc_flags --expt-relaxed-constexpr -Xptxas=-v -Xcompiler=-Wall,-Wextra,-ffp-contract=off)
if(NG_LINE_INFO)
  list(APPEND nvcc_flags -lineinfo)
endif()
if(NG_WERROR)
  list(APPEND nvcc_flags --Werror=all-warnings -Xcompiler=-Werror)
endif()
target_compile_options(narrowgemm_objects PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_flags}>")

set(launcher sh "${CMAKE_CURRENT_LIST_DIR}/check_ptxas.sh")
if(NOT NG_WERROR)
  list(APPEND launcher --warn)
endif()
list(APPEND launcher ${CMAKE_CXX_COMPILER_LAUNCHER})
set_target_properties(narrowgemm_objects PROPERTIES
  CUDA_ARCHITECTURES OFF
  CUDA_STANDARD 20
  CUDA_STANDARD_REQUIRED ON
  CUDA_VISIBILITY_PRESET hidden
  CUDA_COMPILER_LAUNCHER "${launcher}")

# The static runtime opens the driver at its first call, so the library loads where there is none.
# It must be this nvcc's own, and FindCUDAToolkit may prefer another toolkit's in /usr/local/lib.
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
find_library(cuda_runtime cudart_static PATHS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES}
             NO_DEFAULT_PATH NO_CACHE REQUIRED)
target_link_libraries(narrowgemm_objects PUBLIC "${cuda_runtime}" ${CMAKE_DL_LIBS} rt)
