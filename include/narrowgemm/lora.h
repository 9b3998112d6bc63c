/* Many LoRA adapters in one batch: the shrink, the expand, the look-up, and a layer's pool. */
#ifndef NARROWGEMM_LORA_H_
#define NARROWGEMM_LORA_H_

#include "narrowgemm/base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Which of a pool's L slots serves each of S tokens. Segment g is a range of positions that starts
 * at starts[g], and position p stands for token permutation[p], in inputs and outputs alike.
 *
 * Each tensor is INT32 or INT64, may be longer than stated, and is read on the device by every
 * call. Positions outside [0, S), tokens outside [0, S) and segments with a slot outside [0, L) are
 * skipped, and a rank is clamped to [0, R]. A token in several segments gets an unspecified value.
 */
typedef struct ng_lora_batch {
  ng_tensor starts;      /* [G + 1], each segment ending where the next starts; [G] with lengths. */
  ng_tensor lengths;     /* Optional: [G]. */
  ng_tensor slots;       /* [G]. */
  ng_tensor ranks;       /* [L]. */
  ng_tensor permutation; /* Optional: [S]. Without it, position p is token p. */
  int32_t segments;      /* G. */
} ng_lora_batch;

/* Below, token t has slot a and rank r, of the pool's largest R. Values are all BFLOAT16 or all
 * FLOAT16, with any strides. What a formula does not name is not written, and cannot affect the
 * result. The shrink and the expand may have H heads: `x` and `out` are then [S, H, ...], and
 * `weights` either serves all heads or is [L, H, ...]. */

/* out[t, j] = sum over k of x[t, k] * weights[a, j, k], for j < n * r, rounded once from FP32. */
typedef struct ng_lora_shrink_args {
  size_t size;
  ng_tensor x;       /* [S, K]. */
  ng_tensor weights; /* [L, n * R, K]. */
  ng_tensor out;     /* [S, n * R]. */
  ng_lora_batch batch;
  int32_t slices; /* n, from 1 to 64: the layers that are fused. */
} ng_lora_shrink_args;

NG_API ng_status ng_lora_shrink(const ng_lora_shrink_args* args, const ng_call* call);
NG_API ng_status ng_lora_shrink_plan(const ng_lora_shrink_args* args, const ng_call* call,
                                     ng_plan* plan);

/* out[t, c] += scalings[a] * sum over j < r of x[t, i * r + j] * weights[a, c, j], where column c
 * is in slice i. The FP32 update is rounded to the type of `out`, and so is the sum. */
typedef struct ng_lora_expand_args {
  size_t size;
  ng_tensor x;        /* [S, n * R]. */
  ng_tensor weights;  /* [L, N, R]. */
  ng_tensor out;      /* In and out: [S, N or more]. */
  ng_tensor scalings; /* FLOAT32: [L or more], or [L or more, n] with one for each slice. */
  /* Optional, INT32 or INT64: [n + 1]. Slice i is columns [offsets[i], offsets[i + 1]), clamped to
   * [0, N]. Without it the slices are equally wide. */
  ng_tensor offsets;
  ng_lora_batch batch;
  int32_t slices; /* n, from 1 to 64. */
} ng_lora_expand_args;

NG_API ng_status ng_lora_expand(const ng_lora_expand_args* args, const ng_call* call);
NG_API ng_status ng_lora_expand_plan(const ng_lora_expand_args* args, const ng_call* call,
                                     ng_plan* plan);

/* out[t, j] = weights[a, j, ids[t]] for j < r, or extra[a, ids[t] - vocabulary, j] for an id from
 * `vocabulary` on. An id that neither holds gives zeros, and so does all the rest of `out`. */
typedef struct ng_lora_lookup_args {
  size_t size;
  ng_tensor ids;     /* INT32 or INT64: [S]. */
  ng_tensor weights; /* [L, R, V]. */
  ng_tensor extra;   /* Optional: [L, added tokens, R or more]. */
  ng_tensor out;     /* [S, R]. */
  ng_lora_batch batch;
  int32_t vocabulary;
  int32_t clamp_ids; /* Without `extra`, an id from `vocabulary` on counts as `vocabulary` - 1. */
} ng_lora_lookup_args;

NG_API ng_status ng_lora_lookup(const ng_lora_lookup_args* args, const ng_call* call);
NG_API ng_status ng_lora_lookup_plan(const ng_lora_lookup_args* args, const ng_call* call,
                                     ng_plan* plan);

/* The adapters of a linear layer, for ng_linear and ng_mlp. They are off while `a` is absent. The
 * layer's input, after any step and before it is quantised, is shrunk by `a`, and expanded by `b`
 * into the layer's result. That input and that result have the dtype of `a`. */
typedef struct ng_lora {
  ng_tensor a;        /* [L, n * R, K]. */
  ng_tensor b;        /* [L, N, R]. */
  ng_tensor scalings; /* This and the rest are as in ng_lora_expand_args. */
  ng_tensor offsets;
  ng_lora_batch batch;
} ng_lora;

/* The same for one GEMM of ng_moe, with n slices of equal width. A factor that all experts share
 * has 1 for E. In any other, a slot's stride is E times an expert's. L * E is at most 16384. */
typedef struct ng_expert_lora {
  ng_tensor a;        /* [L, E, n * R, K]. */
  ng_tensor b;        /* [L, E, N, R]. */
  ng_tensor scalings; /* As in ng_lora_expand_args. */
  ng_tensor ranks;    /* As in ng_lora_batch. */
} ng_expert_lora;

#ifdef __cplusplus
}
#endif

#endif /* NARROWGEMM_LORA_H_ */
