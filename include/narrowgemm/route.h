/* Routing: from a router's logits, or its input, to the ids and weights that ng_moe takes. */
#ifndef NARROWGEMM_ROUTE_H_
#define NARROWGEMM_ROUTE_H_

#include "narrowgemm/base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* An expert's score, from a token's logits z. Later releases add values. */
typedef enum ng_scoring {
  NG_SCORING_SOFTMAX = 0, /* Over the E routed experts. */
  NG_SCORING_SIGMOID = 1,
  NG_SCORING_SQRT_SOFTPLUS = 2 /* sqrt(log(1 + exp(z))) */
} ng_scoring;

/* Chooses each token's top_k of E experts, best first: by score + selection_bias, or without that
 * by logit. A tie goes to the lower id, and NaN counts as the greatest value, so a token's ids are
 * always distinct and below E. An expert's weight is its score alone, divided under `renormalize`
 * by the chosen scores' sum plus 1e-20, times `scale`, times its `expert_scale`. All is FP32.
 *
 * The logits have L = E columns, or E + shared_experts with `shared_gates`. E is at most 4096.
 * Tensors of real numbers are FLOAT32, FLOAT16 or BFLOAT16 unless stated.
 *
 * A forced kernel, and a plan's label, are for the choice and not for the router's GEMM. */
typedef struct ng_route_args {
  size_t size;
  ng_tensor x;              /* [T, L] logits. With `weight`, [T, H] tokens. */
  ng_tensor expert_ids;     /* Out: [T, top_k + shared_experts], INT32. */
  ng_tensor expert_weights; /* Out: of that shape, FLOAT32. */
  int32_t scoring;          /* An ng_scoring. */
  int32_t renormalize;
  /* All from here on is optional. */
  /* [L, H], FLOAT16 or BFLOAT16, as x then is. The logits are x * weight^T, in FP32 scratch. */
  ng_tensor weight;
  ng_tensor bias;           /* [L], added to the logits. */
  ng_tensor selection_bias; /* [E]. */
  ng_tensor expert_scale;   /* [E]. */
  const float* scale;       /* On the host. NULL is 1. */
  /* Chooses only within the best `top_groups` of `groups` equal runs of experts. A run counts by
   * the sum of its best two with `selection_bias`, and otherwise by its best. 0 is 1 for both. */
  int32_t groups;
  int32_t top_groups;
  /* In place of a choice, token t has the ids table[token_ids[t]]. Both are INT32 or INT64. A
   * token or an id that is out of range gives the id -1 and the weight 0. */
  ng_tensor table;     /* [V, top_k]. */
  ng_tensor token_ids; /* [T]. */
  /* Appends the ids E, E + 1, ..., each with the weight 1, or with `shared_gates` the sigmoid of
   * the logit of that number. */
  int32_t shared_experts;
  int32_t shared_gates;
  ng_tensor padding; /* [T], UINT8. Where it is not 0, all ids are -1 and all weights 0. */
} ng_route_args;

NG_API ng_status ng_route(const ng_route_args* args, const ng_call* call);
NG_API ng_status ng_route_plan(const ng_route_args* args, const ng_call* call, ng_plan* plan);

#ifdef __cplusplus
}
#endif

#endif /* NARROWGEMM_ROUTE_H_ */
