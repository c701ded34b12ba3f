// An RMSNorm of x inside a product for few rows, whatever the weights' format.
//
// The norm commutes with the product: rms_norm(x, w) @ W.T = ((x * w) @ W.T) / rms(x). So a few warps
// multiply each step of x by the norm's weight where it lands in shared memory, and sum its squares on the
// way. The main loop sees an x like any other, and the epilogue divides by the root mean square.
//
// float16 lacks the range for that: x * w can overflow, or sink into the subnormals, where the norm's result
// does not. There the consumers first measure whole rows, while the first weights are on their way, and the
// stages get the norm's result itself.
#pragma once

#include "common/elements.cuh"
#include "native_fused/pipeline/ring.cuh"
#include "native_fused/sm90/shared_memory.cuh"
#include "native_fused/sm90/tma.cuh"

namespace fv {

// x / sqrt(mean(x ** 2) + eps) * (weight_offset + weight). Rows and the weight are multiples of 16 bytes.
struct InputNorm {
  const void* weight;  // null for a weight of 1
  float eps, weight_offset;

  __device__ float inverse_rms(float squares, int k) const { return rsqrtf(squares / k + eps); }
};

// For a ring whose stages each hold kBoxes swizzled boxes of x, of kTokens rows and 64 columns.
template <class Element, class Weight, int kTokens, int kBoxes>
class StageNorm {
  static constexpr int kBoxCols = kSwizzledBytes / sizeof(Element), kStepCols = kBoxes * kBoxCols;
  static constexpr int kRounds = kTokens / 4;  // a warp covers four rows of a box at once
  static constexpr int kParts = 4;             // of a row's squares
  static constexpr int kMostSplits = 8;
  using Piece = Packed<Element, 8>;

 public:
  static constexpr bool kMeasuresFirst = std::is_same_v<Element, float16>, kScalesSums = !kMeasuresFirst;
  static constexpr int kWarps = 3, kThreads = 32 * kWarps;
  static constexpr int kStepBytes = kStepCols * sizeof(Weight);  // of the norm's weight
  static constexpr int kSquaresBytes = kParts * kTokens * sizeof(float);

  InputNorm norm;
  int k, tokens;     // of x, and in this block's tile
  Mbarrier landed;   // one for each stage, with one arrival: its x and its piece of the norm's weight
  uint32_t weights;  // in shared memory, kStepBytes for each stage
  float* squares;    // in shared memory

  // For the producer, which then loads x's boxes on the barrier that this gives.
  __device__ __forceinline__ Mbarrier request(int stage, int col) const {
    const uint32_t bytes = norm.weight == nullptr ? 0 : min(kStepCols, k - col) * sizeof(Weight);
    landed[stage].arrive_expecting(tokens * kBoxes * kSwizzledBytes + bytes);
    if (bytes > 0) {
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
              weights + stage * kStepBytes),
          "l"(weight_at(col)), "r"(bytes), "r"(landed[stage].address)
          : "memory");
    }
    return landed[stage];
  }

  // For the norm's warps. Every tile reads the same weight, so a few tiles are enough to call it.
  __device__ __forceinline__ void prefetch(int warp, int first_col, int steps) const {
    constexpr int kLineCols = 128 / sizeof(Weight);
    const int end = norm.weight == nullptr ? 0 : min(k, first_col + steps * kStepCols);
    for (int col = first_col + (32 * warp + lane_index()) * kLineCols; col < end; col += kThreads * kLineCols)
      prefetch_to_l2(weight_at(col));
  }

  // If kMeasuresFirst: for `warps` other warps, which must then meet the norm's at a barrier.
  __device__ __forceinline__ void measure(const Element* rows, int64_t row_stride, int warp,
                                          int warps) const {
    for (int task = warp; task < tokens * kParts; task += warps) {
      const int token = task / kParts, part = task % kParts;
      const Piece* row = reinterpret_cast<const Piece*>(rows + token * row_stride);
      float total = 0;
      for (int first = 32 * part + lane_index(); first < k / 8; first += 4 * 32 * kParts) {
        Piece pieces[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int index = first + i * 32 * kParts;
          pieces[i] = index < k / 8 ? row[index] : Piece{};
        }
#pragma unroll
        for (const Piece& piece : pieces) {
          float values[8];
          piece.unpack(values);
          total += sum_of_squares(values);
        }
      }
      total = sum_of_lanes<32>(total);
      if (lane_index() == 0) squares[part * kTokens + token] = total;
    }
  }

  // The whole job of one of the norm's warps. A stage is always the same warp's, which gives its `full`
  // barrier one arrival. x lies `x_offset` bytes into it. The warps meet at `barrier`, which is theirs alone.
  __device__ __forceinline__ void apply(const Ring& ring, int x_offset, int first_col, int steps, int warp,
                                        int barrier) const {
    float of_rows[kRounds];  // 1 / rms if that is known, or else this lane's squares
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int token = token_of(round);
      of_rows[round] = kMeasuresFirst && token < tokens ? norm.inverse_rms(total_of<kParts>(token), k) : 0;
    }
    RingPosition position;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, position.advance(ring.stages)) {
      if (position.stage % kWarps != warp) continue;
      landed[position.stage].wait(position.parity);
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        const int col = box * kBoxCols + lane_index() % 8 * 8;
        if (first_col + step * kStepCols + col >= k) continue;  // TMA has put zeros there
        apply_to_box(ring.address(position) + x_offset + box * kTokens * kSwizzledBytes,
                     weights + position.stage * kStepBytes + col * sizeof(Weight), of_rows);
      }
      publish_to_tma();  // wgmma reads as TMA does
      __syncwarp();
      if (lane_index() == 0) ring.full[position.stage].arrive();
    }
    if constexpr (kScalesSums) leave_squares(of_rows, warp, barrier);
  }

  // If kScalesSums, the epilogue must multiply a token's sums by this, before any bias. It may ask for
  // it after a barrier with the norm's warps in all the blocks that split K.
  class RowFactor {
   public:
    // Nothing waits for the loads until the value is asked for.
    __device__ __forceinline__ void request(const StageNorm& of, int token, int splits) {
      const uint32_t address = shared_address(of.squares + token);
#pragma unroll
      for (int rank = 0; rank < kMostSplits; ++rank) {
        parts_[rank] = rank == 0 && splits == 1 ? of.squares[token] : 0;
        if (rank >= splits || splits == 1) continue;
        asm volatile("ld.shared::cluster.f32 %0, [%1];"
                     : "=f"(parts_[rank])
                     : "r"(address_in_block(address, rank))
                     : "memory");
      }
    }

    __device__ __forceinline__ float value(const StageNorm& of) const {
      float total = 0;
#pragma unroll
      for (const float part : parts_) total += part;
      return of.norm.inverse_rms(total, of.k);
    }

   private:
    float parts_[kMostSplits];
  };

 private:
  __device__ const Weight* weight_at(int col) const { return static_cast<const Weight*>(norm.weight) + col; }

  static __device__ int token_of(int round) { return 4 * round + lane_index() / 8; }

  static __device__ __forceinline__ float sum_of_squares(const float (&values)[8]) {
    float total = 0;
#pragma unroll
    for (const float value : values) total = fmaf(value, value, total);
    return total;
  }

  template <int kLanes>
  static __device__ __forceinline__ float sum_of_lanes(float value) {
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) value += __shfl_xor_sync(~0u, value, distance);
    return value;
  }

  template <int kCount>
  __device__ __forceinline__ float total_of(int token) const {
    float total = 0;
#pragma unroll
    for (int part = 0; part < kCount; ++part) total += squares[part * kTokens + token];
    return total;
  }

  // Rows past the last token keep whatever they hold, since their sums are never stored.
  __device__ __forceinline__ void apply_to_box(uint32_t box, uint32_t weight,
                                               float (&of_rows)[kRounds]) const {
    const auto address = [&](int round) {
      return box + token_of(round) * kSwizzledBytes + (lane_index() % 8 ^ token_of(round) % 8) * 16;
    };
    float factors[8] = {1, 1, 1, 1, 1, 1, 1, 1};
    if (norm.weight != nullptr) load_shared<Packed<Weight, 8>>(weight).unpack(factors);
    Piece next = load_shared<Piece>(address(0));
#pragma unroll
    for (float& factor : factors) factor += norm.weight_offset;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (token_of(round) >= tokens) break;
      float values[8];
      next.unpack(values);
      if (round + 1 < kRounds) next = load_shared<Piece>(address(round + 1));
      if constexpr (kScalesSums) of_rows[round] += sum_of_squares(values);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        values[i] = (kScalesSums ? values[i] : values[i] * of_rows[round]) * factors[i];
      store_shared_piece(address(round), Piece::pack(values));
    }
  }

  // Each token's, over this block's span of K, goes to the start of `squares`.
  __device__ __forceinline__ void leave_squares(const float (&of_rows)[kRounds], int warp,
                                                int barrier) const {
    static_assert(kWarps <= kParts && kTokens <= kThreads);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const float total = sum_of_lanes<8>(of_rows[round]);
      if (lane_index() % 8 == 0) squares[warp * kTokens + token_of(round)] = total;
    }
    sync_threads(barrier, kThreads);
    if (const int token = 32 * warp + lane_index(); token < kTokens) squares[token] = total_of<kWarps>(token);
  }
};

// Stands in for StageNorm in a build that takes x as it is.
struct NoNorm {
  static constexpr bool kScalesSums = false;
  static constexpr int kThreads = 0, kStepBytes = 0;

  struct RowFactor {
    __device__ void request(const NoNorm&, int, int) {}
    __device__ float value(const NoNorm&) const { return 1; }
  };
};

}  // namespace fv
