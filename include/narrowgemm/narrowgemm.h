/* narrowgemm's C API.
 *
 * Every operation has two functions. `ng_<op>(args, call)` checks its arguments and runs.
 * `ng_<op>_plan(args, call, plan)` makes the same checks, touches no tensor's data, and reports the
 * kernel and the scratch size; a tensor whose `data` is NULL counts there as well aligned. Neither
 * allocates device memory, synchronises or aborts. Every function may be called from any thread.
 *
 * Structs that begin with `size` may grow: zero them, then set `size` to their `sizeof`.
 */
#ifndef NARROWGEMM_NARROWGEMM_H_
#define NARROWGEMM_NARROWGEMM_H_

#include "narrowgemm/base.h"
#include "narrowgemm/experts.h"
#include "narrowgemm/gemm.h"
#include "narrowgemm/linear.h"
#include "narrowgemm/lora.h"
#include "narrowgemm/matmul.h"
#include "narrowgemm/moe.h"
#include "narrowgemm/nvfp4.h"
#include "narrowgemm/prologue.h"
#include "narrowgemm/quantize.h"
#include "narrowgemm/route.h"

#endif /* NARROWGEMM_NARROWGEMM_H_ */
