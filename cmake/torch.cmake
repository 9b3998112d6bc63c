# The PyTorch binding. It uses LibTorch's stable ABI and Python's limited API, so one build serves
# other Pythons and every torch from 2.10. torch's own CMake package is avoided: it demands a CUDA
# toolkit that matches torch's, and adds its own flags.

find_package(Python REQUIRED COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "from importlib.util import find_spec; print(*find_spec('torch').submodule_search_locations)"
  OUTPUT_VARIABLE torch_root OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT EXISTS "${torch_root}/include/torch/csrc/stable/library.h")
  message(FATAL_ERROR "NG_TORCH needs torch 2.10 or later, and ${Python_EXECUTABLE} has none")
endif()

file(GLOB torch_sources CONFIGURE_DEPENDS src/torch/*.cpp)
add_library(narrowgemm_torch MODULE ${torch_sources})
target_include_directories(narrowgemm_torch SYSTEM PRIVATE "${torch_root}/include")
target_compile_definitions(narrowgemm_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_link_libraries(narrowgemm_torch PRIVATE
  narrowgemm narrowgemm_flags "${torch_root}/lib/libtorch_cpu.so" ${CMAKE_DL_LIBS})
if(Python_Development.Module_FOUND)
  target_link_libraries(narrowgemm_torch PRIVATE Python::Module)
else()
  message(NOTICE "narrowgemm: Python's headers were not found, so eager calls will be slower")
endif()

# torch is always loaded first, so the search path names only the library's own folder.
set_target_properties(narrowgemm_torch PROPERTIES
  INSTALL_RPATH "$ORIGIN"
  BUILD_WITH_INSTALL_RPATH ON)
