// The expert layer on 4-bit weights, for experts with few rows each. Its time is the time to read the
// weights.
//
// Widening them takes most of an SM's instructions at that speed, so every SM must get the same share, and
// many warps must work on it. Tiles of 128 rows or more would do neither for one token. So the work is dealt
// out in units of 16 rows, a block's warps split K, and each uses the warp's own matrix instruction.

#include "native_fused/moe/streaming_consumer.cuh"
#include "native_fused/moe/streaming_loader.cuh"

namespace fv::moe::streaming {

template <class Kind>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    streaming_experts(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) uint8_t shared[];
  Header& header = *reinterpret_cast<Header*>(shared);
  const Ring ring = {shared_address(&header + 1),
                     Kind::kStageBytes,
                     Kind::kStages,
                     {shared_address(header.full)},
                     {shared_address(header.empty)}};
  const int warp = warp_index();
  if (elect_one()) {
    if (warp == 1) {
      ring.init(kLoaderArrivals, kWarps);
      Mbarrier::publish_inits();
    } else if (warp == 2) {
      prefetch_tensor_map(args.codes);
    }
  }
  __syncwarp();
  // The first product writes only the second one's x, and nothing earlier still runs. So the second reads the
  // routing and its first weights without waiting.
  if (Kind::kGated) wait_for_previous_kernel();
  const Tables tables = header.few.or_sorted(args.routing, args.tables, warp, Kind::kGated);
  __syncthreads();

  if (warp == kWarps) {
    produce<Kind>(args, tables, ring);
  } else {
    Consumer<Kind>(args, tables, ring, header, warp).run();
  }
}

template <class Kind>
void launch_product(const Layer& layer, cudaStream_t stream) {
  const GemmParams& gemm = Kind::kGated ? layer.up : layer.down;
  const Arguments args = {make_codes_map(gemm, layer.routing.experts, Kind::kBoxRows, kLineBytes, true),
                          gemm,
                          GroupParts::of(layer.params, Kind::kGated),
                          layer.routing,
                          layer.scratch.tables,
                          layer.params.gate};
  constexpr auto kKernel = streaming_experts<Kind>;
  allow_shared_bytes<kKernel>(kSharedBytes);
  const int most_units = layer.routing.most_tiles() * (gemm.n / Kind::kUnitCols);
  DependentLaunch(lesser(most_units, gemm.sm_count * kBlocksPerSm), kThreads, 1, kSharedBytes, stream)(
      kKernel, args);
}

void launch(const Params& params, void*, cudaStream_t stream) {
  const Layer layer(params);
  layer.sort(stream);
  launch_product<Product<true>>(layer, stream);
  launch_product<Product<false>>(layer, stream);
  layer.sum(stream);
}

}  // namespace fv::moe::streaming

FV_DEFINE_LIBRARY(fv::moe::Params, fv::moe::streaming::launch)
