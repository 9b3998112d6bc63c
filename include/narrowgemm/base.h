/* Status, tensors, devices, settings, and what every operation takes. */
#ifndef NARROWGEMM_BASE_H_
#define NARROWGEMM_BASE_H_

#include <stddef.h>
#include <stdint.h>

#define NG_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Status ---------------------------------------------------------------------------------- */

typedef enum ng_status {
  NG_OK = 0,
  NG_INVALID_ARGUMENT = 1,
  NG_UNSUPPORTED = 2, /* A valid call that this build, device or forced kernel cannot run. */
  NG_SCRATCH_TOO_SMALL = 3,
  NG_RUNTIME_ERROR = 4, /* CUDA or the operating system failed. */
  NG_OUT_OF_MEMORY = 5  /* The call's allocator, or the host's, had no memory. */
} ng_status;

/* The message of this thread's latest failed call, valid until its next one. */
NG_API const char* ng_last_error(void);

NG_API const char* ng_version(void);

/* The GPU architectures compiled in, such as "80 90a". Empty in a CPU-only build. */
NG_API const char* ng_cuda_architectures(void);

/* ---- Tensors --------------------------------------------------------------------------------- */

typedef enum ng_dtype {
  NG_ABSENT = 0, /* An optional tensor that is not given. */
  NG_FLOAT32 = 1,
  NG_FLOAT16 = 2,
  NG_BFLOAT16 = 3,
  NG_FLOAT8_E4M3 = 4,
  NG_INT32 = 5,
  NG_INT64 = 6,
  NG_UINT8 = 7
} ng_dtype;

enum { NG_MAX_DIMS = 4, NG_CPU = -1 };

typedef struct ng_tensor {
  void* data;
  int32_t dtype;  /* An ng_dtype. */
  int32_t device; /* NG_CPU or a CUDA ordinal. */
  int32_t ndim;
  int64_t shape[NG_MAX_DIMS];
  int64_t strides[NG_MAX_DIMS]; /* In elements; not negative. */
} ng_tensor;

/* ---- Devices and kernels --------------------------------------------------------------------- */

enum { NG_MAX_CLUSTER = 8 };

/* All that the planner knows of a device. A plan refuses figures that no GPU comes near. */
typedef struct ng_device_info {
  size_t size;
  char name[64];
  int32_t capability; /* 90 for compute capability 9.0; 0 for the CPU. */
  int32_t sm_count;
  int32_t shared_bytes_per_block;
  int32_t shared_bytes_per_sm;
  int32_t clock_mhz;
  int32_t memory_gb_per_s; /* Peak. */
  /* Entry i counts the clusters of i + 1 blocks that run at once, with one block to an SM. */
  int32_t clusters[NG_MAX_CLUSTER];
  /* Whether the NVFP4 kernel of SM120 has passed its known-answer check on this device. */
  int32_t nvfp4_checked;
} ng_device_info;

/* Describes NG_CPU or a CUDA device of this machine. */
NG_API ng_status ng_describe_device(int32_t device, ng_device_info* info);

/* Describes a well-known card ("h100", "a100", ...) that need not be present. */
NG_API ng_status ng_describe_model(const char* model, ng_device_info* info);

typedef struct ng_kernel_info {
  size_t size;
  const char* name;
  const char* operations; /* Separated by spaces. */
  const char* formats;
  const char* requirements;
  const char* tags; /* Separated by spaces. */
  int32_t min_capability;
  int32_t max_capability;
  int32_t priority; /* The planner takes the highest, and among equals the least estimated time. */
  int32_t built;    /* Whether this build holds its code. */
} ng_kernel_info;

NG_API int32_t ng_kernel_count(void);
NG_API ng_status ng_describe_kernel(int32_t index, ng_kernel_info* info);

/* ---- Process-wide settings ------------------------------------------------------------------- */

/* An option of one call. NG_AUTO is for dependent launch, and is also a value of its ng_option. */
typedef enum ng_switch { NG_OFF = -1, NG_INHERIT = 0, NG_ON = 1, NG_AUTO = 2 } ng_switch;

typedef enum ng_option {
  /* The most SMs that a kernel may occupy; 0, the default, is all of them. */
  NG_OPTION_NUM_SMS = 0,
  /* PDL: let kernels start while their predecessor in the stream ends. They wait for it before they
   * read an input or write anything. 0 is never and 1 is always. NG_AUTO, the default, is between
   * two of our own kernels: within a call, and in a captured graph. Only 1 lets another library's
   * kernel start early. */
  NG_OPTION_DEPENDENT_LAUNCH = 1,
  /* A promise that no running kernel writes a GEMM's `w` or its NVFP4 scales, which may then load
   * before that wait. Our own quantisers count among those kernels. */
  NG_OPTION_CONSTANT_WEIGHTS = 2,
  /* A row's bits do not depend on the rest of its batch. Starts as NARROWGEMM_BATCH_INVARIANT. */
  NG_OPTION_BATCH_INVARIANT = 3,
  /* Calls that ask for fast accumulation get it. Starts as NARROWGEMM_ALLOW_FAST_ACCUMULATION, or
   * else as 1. */
  NG_OPTION_ALLOW_FAST_ACCUMULATION = 4
} ng_option;

NG_API ng_status ng_set_option(int32_t option, int64_t value);
NG_API ng_status ng_get_option(int32_t option, int64_t* value);

/* Forces kernels, named with spaces between, on the calls of their operations and kind of device
 * (CPU or CUDA). "" forces none. Starts as NARROWGEMM_KERNEL. */
NG_API ng_status ng_set_forced_kernels(const char* kernels);
/* Valid until this thread's next call of it. */
NG_API const char* ng_get_forced_kernels(void);

typedef enum ng_log_level {
  NG_LOG_DEBUG = 0,  /* The kernel chosen for a new problem. */
  NG_LOG_WARNING = 1 /* A layout kept a problem off the device's tuned kernels. */
} ng_log_level;

/* The library prints nothing; it gives messages of `min_level` and above to this handler. */
NG_API void ng_set_log_handler(void (*handler)(int32_t level, const char* message),
                               int32_t min_level);

/* ---- What every operation takes -------------------------------------------------------------- */

/* How to run. NULL means the defaults, which are all zero. */
typedef struct ng_call {
  size_t size;
  void* stream;  /* A cudaStream_t of the tensors' device. */
  void* scratch; /* On the tensors' device, aligned to 16 bytes, and unused by others meanwhile. */
  size_t scratch_bytes;
  const char* kernel; /* Forces a kernel by name, or one of its configurations by a plan's label. */
  int32_t batch_invariant; /* Turns that mode on for this call. */
  int32_t cpu_threads;     /* 0 is one for each processor. */
  /* These replace the process-wide options for this call, and 0 inherits them. */
  int32_t dependent_launch; /* An ng_switch. */
  int32_t constant_weights; /* An ng_switch, other than NG_AUTO. */
  int32_t num_sms;          /* Any number beyond the device's count is all of them. */
  /* A promise that the stream's next kernel is from this thread's next call of this library, so
   * that NG_AUTO can overlap the two outside a graph. */
  int32_t followed;
  /* Optional, and called at most once, when the arguments are valid and `scratch` is too small. It
   * returns memory such as `scratch` is, which lasts until the call's kernels end, or else NULL. It
   * must not call an operation of this library. */
  void* (*allocate)(void* context, size_t bytes);
  void* allocate_context;
} ng_call;

typedef struct ng_plan {
  size_t size;
  /* In, optional: plan for this device and not the tensors' own. */
  const ng_device_info* device;
  /* In, optional: hears of each configuration that can run the problem, best first (`refusal` is
   * NULL), and then of each of the operation's kernels that cannot. */
  void (*visit)(void* context, const char* label, double estimated_us, const char* refusal);
  void* context;
  /* Out. The label is a kernel's name, then ":" and its configuration if it has several. It is
   * empty when there is nothing to compute. */
  char label[128];
  size_t scratch_bytes;
} ng_plan;

#ifdef __cplusplus
}
#endif

#endif /* NARROWGEMM_BASE_H_ */
