#include "cuda/sm90/common/tensor_map.cuh"

#include <cudaTypedefs.h>

#include "cuda/device.hpp"

namespace ng::sm90 {
namespace {

CUtensorMapDataType integer_of(int bytes) {
  if (bytes == 1) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  return bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
}

CUtensorMapSwizzle swizzle_of(int box_bytes, MapOptions options) {
  if (box_bytes != options.swizzle) return CU_TENSOR_MAP_SWIZZLE_NONE;
  return box_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
}

}  // namespace

Status encode_tensor_map(const Matrix& matrix, const Extents& extents, int box_rows, int box_cols,
                         CUtensorMap& map, MapOptions options) {
  static const auto encoder = reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(
      cuda::driver_function("cuTensorMapEncodeTiled"));
  if (encoder == nullptr) return runtime_error("the CUDA driver lacks cuTensorMapEncodeTiled");

  const int bytes = element_bytes(matrix.dtype);
  const bool layered = matrix.group_stride != 0;
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(extents.cols),
                              static_cast<cuuint64_t>(extents.rows),
                              static_cast<cuuint64_t>(layered ? extents.groups : 1)};
  const cuuint64_t strides[] = {
      static_cast<cuuint64_t>(bytes * matrix.row_stride),
      static_cast<cuuint64_t>(bytes * (layered ? matrix.group_stride : matrix.row_stride))};
  const cuuint32_t box[] = {static_cast<cuuint32_t>(box_cols), static_cast<cuuint32_t>(box_rows),
                            1};
  const cuuint32_t steps[] = {1, 1, 1};
  const CUresult result = encoder(
      &map, integer_of(bytes), 3, matrix.data, sizes, strides, box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_of(box_cols * bytes, options),
      options.reads_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return {};
  return runtime_error("CUDA failed to encode a tensor map: driver error %d", result);
}

}  // namespace ng::sm90
