// How both kinds of product find 4-bit weights. Each of the layer's two has its own decoder and group size.
#pragma once

#include "native_fused/formats/int4.cuh"
#include "native_fused/formats/mxfp4.cuh"
#include "native_fused/moe/layer.cuh"
#include "native_fused/sm90/tma_stack.cuh"

namespace fv::moe {

template <bool kFirst>
using DecoderOf = std::conditional_t<kFirst, FV_DECODER<T, FV_GATE_UP_SCALE, FV_GATE_UP_ZEROS>,
                                     FV_DECODER<T, FV_DOWN_SCALE, FV_DOWN_ZEROS>>;

// A weight's scales and zero points. An expert's are dense, and start and end on 16 bytes.
struct GroupParts {
  const void *scales, *zeros;
  int64_t scale_stride, zeros_stride;  // between experts
  int groups;                          // in a row
  int last_chunk, log_chunks;          // of a row, and of the chunks in a group

  static GroupParts of(const Params& params, bool is_first) {
    const Operand& scale = is_first ? params.gate_up_scale : params.down_scale;
    const Operand& zeros = is_first ? params.gate_up_zeros : params.down_zeros;
    const int groups = scale.row_stride,
              last_chunk = (is_first ? params.width : params.inner) / kChunkDepth - 1;
    int log_chunks = 0;
    while (last_chunk >> log_chunks >= groups) ++log_chunks;
    return {scale.data, zeros.data, scale.batch_stride, zeros.batch_stride, groups, last_chunk, log_chunks};
  }

  // Past K it is the last, whose codes meet zeros in x.
  __device__ uint32_t group_of(int chunk) const { return min(chunk, last_chunk) >> log_chunks; }

  template <class Scale>
  __device__ const Scale* scales_of(int expert) const {
    return static_cast<const Scale*>(scales) + expert * scale_stride;
  }
  __device__ const uint8_t* zeros_of(int expert) const {
    return static_cast<const uint8_t*>(zeros) + expert * zeros_stride;
  }
};

// Boxes that are 64 bytes wide are swizzled in shared memory, and wider ones are dense.
inline CUtensorMap make_codes_map(const GemmParams& gemm, int experts, int box_rows, int box_bytes,
                                  bool fetch_ahead) {
  const Operand& codes = gemm.weight;
  const cuuint64_t shape[] = {cuuint64_t(gemm.k / 8), cuuint64_t(codes.batch_rows), cuuint64_t(experts)};
  const cuuint64_t stride_bytes[] = {cuuint64_t(4 * codes.row_stride), cuuint64_t(4 * codes.batch_stride)};
  const cuuint32_t box[] = {cuuint32_t(box_bytes / 4), cuuint32_t(box_rows), 1}, steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status = tensor_map_encoder()(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT32, 3, codes.data, shape, stride_bytes, box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_NONE,
      promotion_for(stride_bytes[0], fetch_ahead), CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) fail("cuTensorMapEncodeTiled failed with code %d", static_cast<int>(status));
  return map;
}

}  // namespace fv::moe
