// The warps that widen a streaming product's weights and multiply them.
//
// The order of a sum's terms is free. So a lane takes a whole chunk of each of its two lines, and not the
// columns that the instruction's layout names. It then needs one scale for 32 weights, and no other lane's.
// Its 32 values of x stay in registers for all of a run's units.
#pragma once

#include "native_fused/moe/streaming_config.cuh"
#include "native_fused/pipeline/release.cuh"
#include "native_fused/sm90/mma.cuh"
#include "native_fused/sm90/shared_memory.cuh"

namespace fv::moe::streaming {

template <class Kind>
class Consumer {
  using Decoder = typename Kind::Decoder;
  using Scale = typename Kind::Scale;
  using Words = Packed<float, 4>;
  using Sums = float[kTokenTiles][4];
  static constexpr int kBarrier = 1;
  // With registers to spare, the biases are loaded at a run's start, and a segment's x during the one before.
  static constexpr bool kLoadsAhead = kTokenTiles == 1;

  // A chunk of one token in each tile of 8.
  struct X {
    Words pieces[kTokenTiles][4];
  };

  struct Biases {
    T of_lines[2];
  };

 public:
  __device__ Consumer(const Arguments& args, const Tables& tables, const Ring& ring, const Header& header,
                      int warp)
      : args_(args),
        tables_(tables),
        ring_(ring),
        warp_(warp),
        sums_(shared_address(header.sums) + lane_index() * sizeof(Words)) {}

  __device__ __forceinline__ void run() {
    wait_for_previous_kernel();
    bool is_first = true;
    for_own_runs<Kind>(tables_, args_.gemm.n, [&](const Run& run) {
      int sources[kTokenTiles];
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        const int line = 8 * tile + lane_index() / 4;
        sources[tile] = line >= run.rows ? kNone
                        : Kind::kGated   ? tables_.token_of_row[run.row + line]
                                         : run.row + line;
      }
      X next = load_x(sources, own_chunk());
      const Biases biases = kLoadsAhead ? load_biases(run) : Biases{};
      if (!is_first) sync();  // the last run's sums have been read
      is_first = false;
#pragma unroll 1
      for (int chunk = 0; chunk <= args_.parts.last_chunk; chunk += kSegmentChunks) {
        const X x = next;
        if constexpr (kLoadsAhead) next = load_x(sources, chunk + kSegmentChunks + own_chunk());
        add_segment(x, chunk, run.units);
        if constexpr (!kLoadsAhead) next = load_x(sources, chunk + kSegmentChunks + own_chunk());
      }
      write(run, kLoadsAhead ? biases : load_biases(run));
    });
  }

 private:
  __device__ int own_chunk() const { return warp_ * kSliceChunks + lane_index() % 4; }
  static __device__ void sync() { sync_threads(kBarrier, 32 * kWarps); }

  __device__ __forceinline__ X load_x(const int (&sources)[kTokenTiles], int chunk) const {
    const Operand& rows = args_.gemm.x;
    X x = {};
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      if (sources[tile] == kNone || chunk > args_.parts.last_chunk) continue;
      const T* start = rows.as<T>() + sources[tile] * rows.row_stride + chunk * kChunkDepth;
#pragma unroll
      for (int j = 0; j < 4; ++j) x.pieces[tile][j] = reinterpret_cast<const Words*>(start)[j];
    }
    return x;
  }

  // For the unit that this warp finishes.
  __device__ __forceinline__ Biases load_biases(const Run& run) const {
    Biases biases = {};
    if (warp_ < run.units && args_.gemm.bias.data != nullptr) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        biases.of_lines[i].bits =
            *bias_of<Kind>(args_.gemm, run.expert, run.first_unit + warp_, Kind::own_line(i));
    }
    return biases;
  }

  // Where the loader has put this lane's scale or zero point, for the segment that starts with `chunk`.
  template <class Element>
  __device__ __forceinline__ uint32_t part_offset(int line, int chunk) const {
    const GroupParts& parts = args_.parts;
    const uint32_t group = parts.group_of(chunk + own_chunk()) - parts.group_of(chunk);
    return line * kPartPitch<Element> + line * parts.groups * sizeof(Element) % 4 + group * sizeof(Element);
  }

  template <class Element>
  static __device__ __forceinline__ uint32_t load_bits(uint32_t address) {
    if constexpr (sizeof(Element) == 1) return load_shared<uint8_t>(address);
    if constexpr (sizeof(Element) == 2) return load_shared<uint16_t>(address);
    if constexpr (sizeof(Element) == 4) return load_shared<uint32_t>(address);
  }

  __device__ __forceinline__ void release(float result = 0) {
    release_after(ring_, position_, result);
    position_.advance(ring_.stages);
  }

  __device__ __forceinline__ void add_segment(const X& x, int chunk, int units) {
    if (chunk + warp_ * kSliceChunks > args_.parts.last_chunk) {
#pragma unroll 1
      for (int unit = 0; unit < units; ++unit) ring_.wait_until_full(position_), release();
      return;
    }
    uint32_t scale_offsets[2], zero_offsets[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      scale_offsets[i] = Kind::kCodeBytes + part_offset<Scale>(Kind::own_line(i), chunk);
      zero_offsets[i] = Kind::kZerosOffset + part_offset<uint8_t>(Kind::own_line(i), chunk);
    }
    uint32_t kept = sums_ + warp_ * kWarpSumsBytes;
#pragma unroll 1
    for (int unit = 0; unit < units; ++unit, kept += kUnitSumsBytes) {
      Sums sums;
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile)
        (chunk == 0 ? Words{} : load_shared<Words>(kept + tile * kTileSumsBytes)).unpack(sums[tile]);
      const uint32_t stage = ring_.address(position_);
      ring_.wait_until_full(position_);
      Words codes[2];
      uint32_t scales[2], zeros[2] = {};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        codes[i] = load_shared<Words>(stage + Kind::own_line(i) * kLineBytes + own_chunk() * kChunkBytes);
        scales[i] = load_bits<Scale>(stage + scale_offsets[i]);
        if constexpr (Decoder::kHasZeros) zeros[i] = load_bits<uint8_t>(stage + zero_offsets[i]);
      }
      using Usual = UsualMxfp4<T>;
      if (std::is_same_v<Decoder, Mxfp4<T>> &&
          __all_sync(~0u, Usual::takes(scales[0]) && Usual::takes(scales[1]))) {
        add_slice<Usual>(sums, codes, scales, zeros, x);
      } else {
        add_slice<Decoder>(sums, codes, scales, zeros, x);
      }
      release(sums[0][0]);
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile)
        store_shared_piece(kept + tile * kTileSumsBytes, Words::pack(sums[tile]));
    }
  }

  // Pair j of word t has the columns of word t in x's piece j.
  template <class Widens>
  static __device__ __forceinline__ void add_slice(Sums& sums, const Words (&codes)[2],
                                                   const uint32_t (&scales)[2], const uint32_t (&zeros)[2],
                                                   const X& x) {
    const typename Widens::Group groups[] = {Widens::group(scales[0], zeros[0]),
                                             Widens::group(scales[1], zeros[1])};
#pragma unroll
    for (int t = 0; t < 4; t += 2) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const auto left = [&](int i) -> uint2 {
          return {Widens::pair(codes[i].words[t], j, groups[i]),
                  Widens::pair(codes[i].words[t + 1], j, groups[i])};
        };
        const uint2 upper = left(0), lower = left(1);
#pragma unroll
        for (int tile = 0; tile < kTokenTiles; ++tile) {
          const uint32_t* right = x.pieces[tile][j].words + t;
          warp_mma<T>(sums[tile], upper, lower, {right[0], right[1]});
        }
      }
    }
  }

  // Each warp finishes one unit. It adds the slices' sums in their order.
  __device__ __forceinline__ void write(const Run& run, const Biases& biases) const {
    const GemmParams& gemm = args_.gemm;
    const int unit = run.first_unit + warp_, lane = fresh_lane_index();
    sync();
    if (warp_ >= run.units) return;
    __builtin_assume(run.rows > 0);
#pragma unroll 1
    for (int tile = 0; 8 * tile < run.rows; ++tile) {
      float totals[4] = {};
#pragma unroll
      for (int slice = 0; slice < kWarps; ++slice) {
        float sums[4];
        const uint32_t kept = sums_ + slice * kWarpSumsBytes + warp_ * kUnitSumsBytes + tile * kTileSumsBytes;
        (slice * kSliceChunks > args_.parts.last_chunk ? Words{} : load_shared<Words>(kept)).unpack(sums);
#pragma unroll
        for (int i = 0; i < 4; ++i) totals[i] += sums[i];
      }
      const int line = 8 * tile + lane % 4 * 2;  // and the next
      if (Kind::kGated && args_.routing.input_shares.data != nullptr) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          totals[i] *= tables_.share_of_row[run.row + min(line + i % 2, run.rows - 1)];
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) totals[i] += widen(biases.of_lines[i / 2]);
      if constexpr (Kind::kGated) {
        args_.gate.apply(totals[0], totals[2]), args_.gate.apply(totals[1], totals[3]);
        activate_all<2>(gemm.activation, totals);
        totals[0] *= totals[2], totals[1] *= totals[3];
      }
      T* out = gemm.out.as<T>() + int64_t{run.row + line} * gemm.n + unit * Kind::kUnitCols + lane / 4;
#pragma unroll
      for (int i = 0; i < (Kind::kGated ? 2 : 4); ++i) {
        if (line + i % 2 < run.rows) out[i % 2 * gemm.n + i / 2 * 8] = narrow<T>(totals[i]);
      }
    }
  }

  const Arguments& args_;
  const Tables& tables_;
  const Ring& ring_;
  const int warp_;
  const uint32_t sums_;  // this lane's part of the first
  RingPosition position_;
};

}  // namespace fv::moe::streaming
