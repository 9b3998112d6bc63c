// Loads of tensor-core operands from shared memory.
#pragma once

#include <cstdint>

namespace ng::ptx {

// Loads four 8x8 matrices of 16-bit elements. Lane l points at row l % 8 of matrix l / 8, aligned
// to 16 bytes, and receives from each matrix the pair l % 4 of row l / 4.
__device__ __forceinline__ void ldmatrix_x4(uint32_t (&pairs)[4], const void* shared_row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(shared_row)))
               : "memory");
}

// Transposes an 8 x 8 matrix of halves, of which lane l holds the pair l % 4 of row l / 4.
__device__ __forceinline__ uint32_t movmatrix_trans(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

}  // namespace ng::ptx
