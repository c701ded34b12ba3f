// Merges the sums of a block's warps, then of a cluster's blocks, then of the teams that share a tile.
//
// Each level adds in a fixed order, so the bits do not depend on timing. Teams leave their sums in the
// workspace and go on, and whichever block comes last merges them: none ever waits for a block outside its
// cluster.
#pragma once

#include "native_fused/attention/decode_softmax.cuh"

namespace fv::attention::decode {

// A row's softmax over some of its keys, spread over a warp. With 64 columns, the upper lanes repeat the
// lower.
struct RowSums {
  static constexpr int kQuads = (kWidth + 127) / 128;

  float largest = kHidden, total = 0;
  float4 quads[kQuads] = {};

  static __device__ int col_of(int quad) { return 128 * quad + 4 * lane_index(); }

  // `read` gives the four floats from a column of a row of kSumsPitch.
  template <class Read>
  static __device__ __forceinline__ RowSums from(Read&& read) {
    const float4 tail = read(kWidth);
    RowSums row = {tail.x, tail.y};
#pragma unroll
    for (int i = 0; i < kQuads; ++i) row.quads[i] = read(col_of(i) % kWidth);
    return row;
  }

  __device__ __forceinline__ void store(float* row) const {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      if (col_of(i) < kWidth) *reinterpret_cast<float4*>(row + col_of(i)) = quads[i];
    }
    if (lane_index() == 0) *reinterpret_cast<float4*>(row + kWidth) = {largest, total, 0, 0};
  }

  // `largest` must be at least the other's.
  __device__ __forceinline__ void add(const RowSums& other) {
    const float weight = weight_of(other.largest, largest);
    total += weight * other.total;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      quads[i].x += weight * other.quads[i].x;
      quads[i].y += weight * other.quads[i].y;
      quads[i].z += weight * other.quads[i].z;
      quads[i].w += weight * other.quads[i].w;
    }
  }
};

// Of `count` rows, where read(i, col) reads the i-th. kAtOnce of them are in flight together.
template <int kAtOnce, class Read>
__device__ __forceinline__ RowSums merged(int count, Read&& read) {
  RowSums so_far;
#pragma unroll 1
  for (int first = 0; first < count; first += kAtOnce) {
    RowSums some[kAtOnce], all = {so_far.largest};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i < count) some[i] = RowSums::from([&](int col) { return read(first + i, col); });
    }
#pragma unroll
    for (const RowSums& each : some) all.largest = fmaxf(all.largest, each.largest);
    all.add(so_far);
#pragma unroll
    for (const RowSums& each : some) all.add(each);
    so_far = all;
  }
  return so_far;
}

// The whole block calls `run`, once each warp has stored its sums over its stages.
struct Merge {
  const Arguments& args;
  const Place& place;
  const Share& share;
  Shared& shared;

  // Each block of a cluster finishes its own rows, so each has its own tally. No two cut tiles begin in the
  // same team.
  __device__ bool has_tally() const { return share.shares > 1 && place.rank < share.rows(place); }
  __device__ Tally tally() const {
    return {args.tallies + (share.first_team * args.slices + place.slice) * args.cluster + place.rank};
  }

  // Early, so that its round trips lie under those of the first keys. No other warp should wait for it.
  __device__ void prepare() const {
    if (has_tally() && threadIdx.x == 0) tally().join();
  }

  __device__ __forceinline__ void run() const {
    __syncthreads();
    if (args.cluster > 1) {
#pragma unroll 1
      for (int row = place.warp; row < share.rows(place); row += kWarps) {
        const RowSums sums = of_block(row);
        __syncwarp();
        sums.store(of_warp(0, row));
      }
      cluster_arrive();
      cluster_wait();
    }
    for_own_rows([&](int row) {
      const RowSums sums = args.cluster > 1 ? of_cluster(row) : of_block(row);
      share.shares > 1 ? sums.store(of_share(share.number, row)) : write(sums, row);
    });
    // The stages are filled again, or the block ends, only when nobody reads the sums in them any more.
    if (args.cluster > 1) cluster_arrive_relaxed();
    __syncthreads();
    if (has_tally()) {
      if (threadIdx.x == 0) shared.is_last = tally().arrive(share.shares);
      __syncthreads();
      if (shared.is_last) for_own_rows([&](int row) { write(of_teams(row), row); });
    }
    if (args.cluster > 1) cluster_wait();
  }

  template <class Body>
  __device__ __forceinline__ void for_own_rows(Body&& body) const {
#pragma unroll 1
    for (int row = place.warp * args.cluster + place.rank; row < share.rows(place);
         row += kWarps * args.cluster)
      body(row);
  }

  __device__ float* of_warp(int warp, int row) const {
    return reinterpret_cast<float*>(shared.rings[warp]) + row * kSumsPitch;
  }

  // The next cut tile begins no sooner than in this one's last team, so their slots never meet.
  __device__ float* of_share(int number, int row) const {
    const int slot = (2 * share.first_team + number) * args.slices + place.slice;
    return args.sums + (slot * kRows + row) * kSumsPitch;
  }

  __device__ __forceinline__ RowSums of_block(int row) const {
    return merged<kWarps>(kWarps, [&](int warp, int col) {
      return *reinterpret_cast<const float4*>(of_warp(warp, row) + col);
    });
  }

  __device__ __forceinline__ RowSums of_cluster(int row) const {
    return merged<kMostCluster>(args.cluster, [&](int rank, int col) {
      return load_from_cluster(address_in_block(shared_address(of_warp(0, row) + col), rank));
    });
  }

  __device__ __forceinline__ RowSums of_teams(int row) const {
    return merged<16 / RowSums::kQuads>(share.shares, [&](int number, int col) {
      return __ldcg(reinterpret_cast<const float4*>(of_share(number, row) + col));
    });
  }

  // A row that has seen no key gives zeros.
  __device__ __forceinline__ void write(const RowSums& sums, int row) const {
    const Params& params = args.params;

    const float given = params.sinks ? sink_of(params, place.head_of(row)) : kHidden;
    const float sink = given > __FLT_MAX__ ? __FLT_MAX__ : given;  // or infinity would not cancel
    const float largest = fmaxf(sums.largest, sink);
    const float weight = weight_of(sums.largest, largest),
                total = weight * sums.total + weight_of(sink, largest);
    const float factor = total == 0 ? 0 : __fdividef(weight, total);
    T* out = share.head(params.out, place, row);
#pragma unroll
    for (int i = 0; i < RowSums::kQuads; ++i) {
      const float4 quad = sums.quads[i];
      const float values[] = {quad.x * factor, quad.y * factor, quad.z * factor, quad.w * factor};
      if (RowSums::col_of(i) < params.width)
        *reinterpret_cast<Packed<T, 4>*>(out + RowSums::col_of(i)) = Packed<T, 4>::pack(values);
    }
  }
};

}  // namespace fv::attention::decode
