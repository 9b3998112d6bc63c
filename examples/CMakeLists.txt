# A project of its own, which uses an installed narrowgemm. See docs/install.md.
cmake_minimum_required(VERSION 3.16)
project(narrowgemm_examples LANGUAGES C CXX)

find_package(narrowgemm 0.1 REQUIRED)

add_executable(block_gemm block_gemm.c)
target_compile_features(block_gemm PRIVATE c_std_99)
target_link_libraries(block_gemm PRIVATE narrowgemm::narrowgemm m)

add_executable(grouped_nvfp4 grouped_nvfp4.c)
target_compile_features(grouped_nvfp4 PRIVATE c_std_99)
target_link_libraries(grouped_nvfp4 PRIVATE narrowgemm::narrowgemm m)

add_executable(scaled_gemm scaled_gemm.cpp)
target_compile_features(scaled_gemm PRIVATE cxx_std_17)
target_link_libraries(scaled_gemm PRIVATE narrowgemm::narrowgemm)
