// Warpgroup instructions (sm_90a): matrix products, register budgets and fragment stores.
#pragma once

#include <cstdint>

#include "narrowgemm/base.h"

namespace ng::ptx {

__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving arithmetic on these registers across a fence or a wait.
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ __forceinline__ void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

template <class T, int kCount>
__device__ __forceinline__ void pin(T (&registers)[kCount]) {
#pragma unroll
  for (T& value : registers) pin(value);
}

// The descriptors and the flag are declared as outputs only so that they take the numbers 0 to 2,
// which lets each width's register list extend the one before.
#define NG_FOUR(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define NG_EIGHT(i) NG_FOUR(i), NG_FOUR((i) + 4)
#define NG_REGISTERS_8 "%3,%4,%5,%6"
#define NG_REGISTERS_16 NG_REGISTERS_8 ",%7,%8,%9,%10"
#define NG_REGISTERS_32 NG_REGISTERS_16 ",%11,%12,%13,%14,%15,%16,%17,%18"
#define NG_REGISTERS_48 NG_REGISTERS_32 ",%19,%20,%21,%22,%23,%24,%25,%26"
#define NG_REGISTERS_64 NG_REGISTERS_48 ",%27,%28,%29,%30,%31,%32,%33,%34"
#define NG_REGISTERS_80 NG_REGISTERS_64 ",%35,%36,%37,%38,%39,%40,%41,%42"
#define NG_REGISTERS_96 NG_REGISTERS_80 ",%43,%44,%45,%46,%47,%48,%49,%50"
#define NG_REGISTERS_112 NG_REGISTERS_96 ",%51,%52,%53,%54,%55,%56,%57,%58"
#define NG_REGISTERS_128 NG_REGISTERS_112 ",%59,%60,%61,%62,%63,%64,%65,%66"
#define NG_REGISTERS_144 NG_REGISTERS_128 ",%67,%68,%69,%70,%71,%72,%73,%74"
#define NG_REGISTERS_160 NG_REGISTERS_144 ",%75,%76,%77,%78,%79,%80,%81,%82"
#define NG_REGISTERS_176 NG_REGISTERS_160 ",%83,%84,%85,%86,%87,%88,%89,%90"
#define NG_REGISTERS_192 NG_REGISTERS_176 ",%91,%92,%93,%94,%95,%96,%97,%98"
#define NG_REGISTERS_208 NG_REGISTERS_192 ",%99,%100,%101,%102,%103,%104,%105,%106"
#define NG_REGISTERS_224 NG_REGISTERS_208 ",%107,%108,%109,%110,%111,%112,%113,%114"
#define NG_REGISTERS_240 NG_REGISTERS_224 ",%115,%116,%117,%118,%119,%120,%121,%122"
#define NG_REGISTERS_256 NG_REGISTERS_240 ",%123,%124,%125,%126,%127,%128,%129,%130"
#define NG_OPERANDS_8 NG_FOUR(0)
#define NG_OPERANDS_16 NG_EIGHT(0)
#define NG_OPERANDS_32 NG_OPERANDS_16, NG_EIGHT(8)
#define NG_OPERANDS_48 NG_OPERANDS_32, NG_EIGHT(16)
#define NG_OPERANDS_64 NG_OPERANDS_48, NG_EIGHT(24)
#define NG_OPERANDS_80 NG_OPERANDS_64, NG_EIGHT(32)
#define NG_OPERANDS_96 NG_OPERANDS_80, NG_EIGHT(40)
#define NG_OPERANDS_112 NG_OPERANDS_96, NG_EIGHT(48)
#define NG_OPERANDS_128 NG_OPERANDS_112, NG_EIGHT(56)
#define NG_OPERANDS_144 NG_OPERANDS_128, NG_EIGHT(64)
#define NG_OPERANDS_160 NG_OPERANDS_144, NG_EIGHT(72)
#define NG_OPERANDS_176 NG_OPERANDS_160, NG_EIGHT(80)
#define NG_OPERANDS_192 NG_OPERANDS_176, NG_EIGHT(88)
#define NG_OPERANDS_208 NG_OPERANDS_192, NG_EIGHT(96)
#define NG_OPERANDS_224 NG_OPERANDS_208, NG_EIGHT(104)
#define NG_OPERANDS_240 NG_OPERANDS_224, NG_EIGHT(112)
#define NG_OPERANDS_256 NG_OPERANDS_240, NG_EIGHT(120)

#define NG_WGMMA(n, types, flags)                                                               \
  asm volatile(                                                                                 \
      "{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n"                                               \
      "wgmma.mma_async.sync.aligned.m64n" #n types " {" NG_REGISTERS_##n "}, %0, %1, p, " flags \
                                                                         ";\n}"                 \
      : "+l"(a), "+l"(b), "+r"(accumulate), NG_OPERANDS_##n)

// d = a * b^T (+ d), over 32 bytes of K: a has 64 rows, and b twice as many as d has registers.
#define NG_DEFINE_WGMMA(n)                                                          \
  template <ng_dtype kOperand>                                                      \
  __device__ __forceinline__ void wgmma(float(&d)[(n) / 2], uint64_t a, uint64_t b, \
                                        int accumulate) {                           \
    if constexpr (kOperand == NG_FLOAT8_E4M3) {                                     \
      NG_WGMMA(n, "k32.f32.e4m3.e4m3", "1, 1");                                     \
    } else if constexpr (kOperand == NG_BFLOAT16) {                                 \
      NG_WGMMA(n, "k16.f32.bf16.bf16", "1, 1, 0, 0");                               \
    } else {                                                                        \
      NG_WGMMA(n, "k16.f32.f16.f16", "1, 1, 0, 0");                                 \
    }                                                                               \
  }

NG_DEFINE_WGMMA(8)
NG_DEFINE_WGMMA(16)
NG_DEFINE_WGMMA(32)
NG_DEFINE_WGMMA(48)
NG_DEFINE_WGMMA(64)
NG_DEFINE_WGMMA(80)
NG_DEFINE_WGMMA(96)
NG_DEFINE_WGMMA(112)
NG_DEFINE_WGMMA(128)
NG_DEFINE_WGMMA(144)
NG_DEFINE_WGMMA(160)
NG_DEFINE_WGMMA(176)
NG_DEFINE_WGMMA(192)
NG_DEFINE_WGMMA(208)
NG_DEFINE_WGMMA(224)
NG_DEFINE_WGMMA(240)
NG_DEFINE_WGMMA(256)

// The same with `a` in registers, which are the last operands.
#define NG_WGMMA_REGISTERS(n, types, a_list, flags)                                                \
  asm volatile(                                                                                    \
      "{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n"                                                  \
      "wgmma.mma_async.sync.aligned.m64n" #n types " {" NG_REGISTERS_##n "}, {" a_list             \
                                                                         "}, %1, p, " flags ";\n}" \
      : "+r"(unused), "+l"(b), "+r"(accumulate), NG_OPERANDS_##n                                   \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))

#define NG_DEFINE_WGMMA_REGISTERS(n, a_list)                                                   \
  template <ng_dtype kOperand>                                                                 \
  __device__ __forceinline__ void wgmma(float(&d)[(n) / 2], const uint32_t(&a)[4], uint64_t b, \
                                        int accumulate) {                                      \
    int unused = 0;                                                                            \
    if constexpr (kOperand == NG_FLOAT8_E4M3) {                                                \
      NG_WGMMA_REGISTERS(n, "k32.f32.e4m3.e4m3", a_list, "1, 1");                              \
    } else if constexpr (kOperand == NG_BFLOAT16) {                                            \
      NG_WGMMA_REGISTERS(n, "k16.f32.bf16.bf16", a_list, "1, 1, 0");                           \
    } else {                                                                                   \
      NG_WGMMA_REGISTERS(n, "k16.f32.f16.f16", a_list, "1, 1, 0");                             \
    }                                                                                          \
  }

NG_DEFINE_WGMMA_REGISTERS(16, "%11,%12,%13,%14")
NG_DEFINE_WGMMA_REGISTERS(64, "%35,%36,%37,%38")
NG_DEFINE_WGMMA_REGISTERS(96, "%51,%52,%53,%54")
NG_DEFINE_WGMMA_REGISTERS(128, "%67,%68,%69,%70")
NG_DEFINE_WGMMA_REGISTERS(144, "%75,%76,%77,%78")
NG_DEFINE_WGMMA_REGISTERS(176, "%91,%92,%93,%94")
NG_DEFINE_WGMMA_REGISTERS(256, "%131,%132,%133,%134")

template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Stores 16 x 16 halves. Lane l gives the address of row l % 16, 16-byte chunk l / 16.
__device__ __forceinline__ void stmatrix_x4(uint32_t address, uint4 halves) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(halves.x), "r"(halves.y), "r"(halves.z), "r"(halves.w)
               : "memory");
}

// Stores four 8 x 8 matrices, each transposed. Lane l gives the address of row l % 8 of matrix l
// / 8.
__device__ __forceinline__ void stmatrix_x4_trans(uint32_t address, uint4 halves) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
      "r"(halves.x), "r"(halves.y), "r"(halves.z), "r"(halves.w)
      : "memory");
}

// True in one lane of a converged warp, the same one each time. Unlike a test of the lane's number,
// it tells ptxas that what follows may use the uniform registers that TMA instructions need.
__device__ __forceinline__ bool elect_sync() {
  uint32_t elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}"
               : "=r"(elected));
  return elected != 0;
}

}  // namespace ng::ptx
