// The epilogue of the tiled GEMM for what TMA cannot move: an odd width, an unaligned or broadcast
// residual, or an fp32 result.
//
// Each warp turns chunks of 16 x 32 through shared memory, so that its lanes lie along a row and every
// access to global memory is contiguous.
#pragma once

#include "native_fused/tiled_config.cuh"

namespace fv::tiled {

class GeneralEpilogue {
  static constexpr int kWidth = 32;

 public:
  static constexpr int kBarriersPerWarp = 0;

  static void describe(Arguments&) {}

  __device__ GeneralEpilogue(const Arguments& args, uint8_t* shared, Mbarrier, int warp)
      : args_(args), slot_(reinterpret_cast<float*>(shared + kSlotsOffset + warp * kSlotBytes)) {}

  // Called shortly before the main loop ends.
  __device__ void prepare(Corner corner) const {
    const GemmParams& params = args_.params;
    if (args_.pointers.residual == nullptr || params.residual.col_stride != 1) return;
    const int size = params.fp32_out ? 4 : 2;
    const int bytes = min(kOutN, params.n - corner.col) * size;
    for (int block = 0; block < kMmaBlocks; ++block) {
      const int row = min(corner.row + block * kMmaM + lane_index() % kWarpRows, params.m - 1);
      const char* start = static_cast<const char*>(args_.pointers.residual) +
                          (params.residual.row_offset(row) + corner.col) * size;
      for (int at = lane_index() / kWarpRows * 64; at < bytes; at += 128) prefetch_to_l2(start + at);
    }
  }

  __device__ void run(Accumulators& accumulators, Corner corner, bool) {
    static_assert(!kGeneralEpilogue || kOutN % kWidth == 0);
#pragma unroll
    for (int block = 0; block < kMmaBlocks; ++block) {
#pragma unroll
      for (int col = 0; col < kOutN; col += kWidth) {
        const float* source = accumulators[block] + col / 2;
        float values[kWidth / 2];
#pragma unroll
        for (int i = 0; i < kWidth / 2; ++i) values[i] = source[i];
        activate_all<kWidth / 2>(args_.params.activation, values);
#pragma unroll
        for (int i = 0; i < kWidth / 2; i += 2) {
          float2 pair = {values[i], values[i + 1]};
          if constexpr (kGated) pair = {pair.x * source[kOutN / 2 + i], pair.y * source[kOutN / 2 + i + 1]};
          const int at = position(lane_index() / 4 + i % 4 * 4, i / 4 * 8 + lane_index() % 4 * 2);
          *reinterpret_cast<float2*>(slot_ + at) = pair;
        }
        __syncwarp();
        const Corner chunk = {corner.row + block * kMmaM, corner.col + col};
        with_output_type<T>(args_.params.fp32_out, [&](auto type) { write<decltype(type)>(chunk); });
        __syncwarp();
      }
    }
  }

  __device__ void finish() const {}

 private:
  // The exclusive or keeps the four rows that half a warp writes in different banks.
  static __device__ int position(int row, int col) { return row * kWidth + (col ^ (row % 4 * 8)); }

  // One column of a chunk. Rows outside the matrix are not read.
  template <class Element>
  static __device__ void gather(Element (&column)[kWarpRows], const Element* data, const Layout& layout,
                                int first_row, int rows, int col) {
    int64_t row_in_batch = layout.batch_rows ? first_row % static_cast<uint32_t>(layout.batch_rows) : 0;
    data += layout.row_offset(first_row) + col * layout.col_stride;
    if (layout.batch_rows == 0 || row_in_batch + rows <= layout.batch_rows) {
#pragma unroll
      for (int i = 0; i < kWarpRows; ++i) column[i] = i < rows ? data[i * layout.row_stride] : Element{};
      return;
    }
#pragma unroll
    for (int i = 0; i < kWarpRows; ++i) {
      column[i] = i < rows ? *data : Element{};
      data += layout.row_stride;
      if (++row_in_batch == layout.batch_rows) {
        data += layout.batch_stride - layout.batch_rows * layout.row_stride;
        row_in_batch = 0;
      }
    }
  }

  template <class Out>
  __device__ void write(Corner chunk) const {
    const GemmParams& params = args_.params;
    const int col = chunk.col + lane_index();
    const int rows = params.m - chunk.row;
    if (col >= params.n || rows <= 0) return;
    float values[kWarpRows];
#pragma unroll
    for (int i = 0; i < kWarpRows; ++i) values[i] = slot_[position(i, lane_index())];
    if (!kGated && args_.pointers.scale != nullptr) {
      T scale[kWarpRows];
      gather(scale, args_.pointers.scale, params.scale, chunk.row, min(rows, kWarpRows), col);
#pragma unroll
      for (int i = 0; i < kWarpRows; ++i) values[i] *= static_cast<float>(scale[i]);
    }
    if (!kGated && args_.pointers.residual != nullptr) {
      Out residual[kWarpRows];
      gather(residual, static_cast<const Out*>(args_.pointers.residual), params.residual, chunk.row,
             min(rows, kWarpRows), col);
#pragma unroll
      for (int i = 0; i < kWarpRows; ++i) values[i] += static_cast<float>(residual[i]);
    }
    Out* out = static_cast<Out*>(args_.pointers.out) + chunk.row * params.out.row_stride +
               col * params.out.col_stride;
#pragma unroll
    for (int i = 0; i < kWarpRows; ++i) {
      if (i < rows) out[i * params.out.row_stride] = static_cast<Out>(values[i]);
    }
  }

  const Arguments& args_;
  float* const slot_;
};

}  // namespace fv::tiled
