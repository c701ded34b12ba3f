// Hopper's limits on a launch, and the state in which its blocks start.
#pragma once

#include "memory.h"
#include "parser.h"

constexpr int kMostSharedBytes = 227 * 1024, kDefaultSharedBytes = 48 * 1024;

inline int dynamic_shared_start(const Kernel& kernel) {
  return round_up(kernel.static_shared_bytes, kernel.dynamic_alignment);
}

inline void check_launch(const Kernel& kernel, const Launch& launch) {
  if (launch.block_threads() < 1 || launch.block_threads() > kernel.most_threads)
    fault("invalid launch: %d threads, where at most %d are allowed", launch.block_threads(),
          kernel.most_threads);
  const int allowed = kernel.allowed_shared_bytes >= 0 ? kernel.allowed_shared_bytes
                                                       : kDefaultSharedBytes - kernel.static_shared_bytes;
  if (launch.shared_bytes > allowed || dynamic_shared_start(kernel) + launch.shared_bytes > kMostSharedBytes)
    fault("invalid launch: %d bytes of dynamic shared memory, where %d are allowed", launch.shared_bytes,
          allowed);
  if (launch.cluster_blocks() < 1 || launch.cluster_blocks() > (kernel.allows_large_clusters ? 16 : 8))
    fault("invalid launch: a cluster of %d blocks", launch.cluster_blocks());
  for (int i = 0; i < 3; ++i)
    if (launch.blocks[i] < 1 || launch.blocks[i] > (i == 0 ? INT32_MAX : 65535) ||
        launch.blocks[i] % launch.cluster[i] != 0)
      fault("invalid launch: %u blocks along %c, in clusters of %u", launch.blocks[i], "xyz"[i],
            launch.cluster[i]);
}

// Only the assembler knows a kernel's registers, so its launch bounds stand in for them.
inline int blocks_per_sm(const Kernel& kernel, int threads, int shared_bytes) {
  const int by_memory =
      (kMostSharedBytes + kReservedShared) / (dynamic_shared_start(kernel) + shared_bytes + kReservedShared);
  return std::min(std::min(by_memory, 2048 / round_up(threads, 32)),
                  kernel.least_blocks ? kernel.least_blocks : 32);
}

inline int resident_clusters(const Kernel& kernel, const Launch& launch, int sm_count) {
  return std::max(1, sm_count * blocks_per_sm(kernel, launch.block_threads(), launch.shared_bytes) /
                         launch.cluster_blocks());
}

inline void split_index(uint64_t index, const uint32_t (&sizes)[3], uint32_t (&out)[3]) {
  for (int i = 0; i < 3; index /= sizes[i++]) out[i] = index % sizes[i];
}

inline void fill_special(Warp& w, const std::string& name, Row& row) {
  const Grid& grid = *w.grid;
  const Block& block = *w.block;
  const size_t dot = name.find('.');
  const std::string base = name.substr(0, dot);
  const int axis = dot == std::string::npos ? 0 : name[dot + 1] - 'x';
  const auto all = [&](const char* special, auto value) {
    if (base != special) return false;
    for (int lane = 0; lane < 32; ++lane) row[lane] = value(lane);
    return true;
  };
  const auto thread = [&](int lane) {
    uint32_t id[3];
    split_index(32 * w.index + lane, grid.threads, id);
    return id[axis];
  };
#define IS(special, value) \
  if (all(special, [&](int lane) { return value; })) return
  IS("%tid", thread(lane));
  IS("%ntid", grid.threads[axis]);
  IS("%ctaid", block.id[axis]);
  IS("%nctaid", grid.blocks[axis]);
  IS("%clusterid", block.cluster->id[axis]);
  IS("%nclusterid", grid.blocks[axis] / grid.cluster[axis]);
  IS("%cluster_ctaid", block.id_in_cluster[axis]);
  IS("%cluster_nctaid", grid.cluster[axis]);
  IS("%cluster_ctarank", block.rank);
  IS("%cluster_nctarank", grid.cluster_blocks());
  IS("%laneid", lane);
  IS("%warpid", w.index);
  IS("%lanemask_eq", 1u << lane);
  IS("%lanemask_lt", (1u << lane) - 1);
  IS("%lanemask_le", (2u << lane) - 1);
  IS("%lanemask_gt", ~((2u << lane) - 1));
  IS("%lanemask_ge", ~((1u << lane) - 1));
  IS("%dynamic_smem_size", grid.shared_bytes);
  IS("%nsmid", grid.call.sm_count);
  IS("WARP_SZ", 32);
#undef IS
  fault("the emulator does not know the register %s", name.c_str());
}

// `registers` may hold anything.
inline void start_warp(Grid& grid, Block& block, int index, Row* registers) {
  const Kernel& kernel = *grid.kernel;
  const int lanes = grid.block_threads() - 32 * index;
  Warp& w = block.warps[index];
  w.grid = &grid, w.block = &block, w.index = index, w.registers = registers;
  w.alive = lanes >= 32 ? kAllLanes : (1u << lanes) - 1;
  w.strands = {{0, w.alive}};
  w.index_in_cluster = block.rank * block.warps.size() + index;
  w.clock.times.resize(grid.cluster_blocks() * block.warps.size());
  w.clock.times[w.index_in_cluster] = 1;
  w.local.assign(32 * round_up(kernel.local_bytes, 16), kPoison);
  w.register_count =
      std::min(256, 65536 / (round_up(kernel.most_threads, 128) * std::max(1, kernel.least_blocks)) / 8 * 8);
  w.slowness = grid.schedule == kRandom ? 1 << 2 * grid.random(3) : 1;
  const uint32_t shared = block.rank << kRankShift | kReservedShared;
  for (const Preset& preset : kernel.presets) {
    const uint64_t value = preset.what == Preset::kConstant        ? preset.value
                           : preset.what == Preset::kSharedAddress ? shared + preset.value
                                                                   : shared + dynamic_shared_start(kernel);
    for (uint64_t& lane : w[preset.reg]) lane = value;
    if (preset.what == Preset::kSpecial) fill_special(w, preset.name, w[preset.reg]);
  }
}

inline std::unique_ptr<Cluster> start_cluster(Grid& grid, uint64_t index,
                                              const std::function<Row*()>& new_registers) {
  auto cluster = std::make_unique<Cluster>();
  const uint32_t clusters[3] = {grid.blocks[0] / grid.cluster[0], grid.blocks[1] / grid.cluster[1],
                                grid.blocks[2] / grid.cluster[2]};
  split_index(index, clusters, cluster->id);
  cluster->blocks.resize(grid.cluster_blocks());
  cluster->live_threads = grid.cluster_blocks() * grid.block_threads();
  cluster->has_previous_kernel_ended = !grid.is_dependent;
  for (Block& block : cluster->blocks) {
    block.cluster = cluster.get();
    block.rank = &block - cluster->blocks.data();
    split_index(block.rank, grid.cluster, block.id_in_cluster);
    for (int i = 0; i < 3; ++i) block.id[i] = cluster->id[i] * grid.cluster[i] + block.id_in_cluster[i];
    const int fixed =
        grid.shared_bytes ? dynamic_shared_start(*grid.kernel) : grid.kernel->static_shared_bytes;
    block.shared.assign(kReservedShared + fixed + grid.shared_bytes, kPoison);
    block.words.resize(block.shared.size() / 4 + 1);
    block.warps.resize(block.live_warps = (grid.block_threads() + 31) / 32);
    for (int i = 0; i < block.live_warps; ++i) start_warp(grid, block, i, new_registers());
  }
  return cluster;
}
