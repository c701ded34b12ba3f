// Launching kernels, with clusters and programmatic dependent launch on Hopper.
#pragma once

#include "common/abi.h"

namespace fv {

constexpr int kMaxSharedBytes = 227 * 1024;

// Remembers a positive number for each device. Two threads may both compute it, to the same effect.
class PerDevice {
 public:
  template <class Compute>
  int get(Compute&& compute) {
    int device;
    check(cudaGetDevice(&device));
    if (device >= kDevices) return compute();
    int value = __atomic_load_n(values_ + device, __ATOMIC_ACQUIRE);
    if (value == 0) __atomic_store_n(values_ + device, value = compute(), __ATOMIC_RELEASE);
    return value;
  }

 private:
  static constexpr int kDevices = 64;
  int values_[kDevices] = {};
};

inline dim3 grid_of(int64_t blocks) {
  if (blocks > INT32_MAX) fail("%s", "the problem needs more than 2^31 blocks");
  return dim3(blocks);
}

// The kernel may start before its predecessor ends: it must call wait_for_previous_kernel() before it
// reads or writes global memory.
class DependentLaunch {
 public:
  DependentLaunch(dim3 grid, dim3 threads, dim3 cluster, int shared_bytes, cudaStream_t stream) {
    attributes_[0].id = cudaLaunchAttributeClusterDimension;
    attributes_[0].val.clusterDim = {cluster.x, cluster.y, cluster.z};
    attributes_[1].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes_[1].val.programmaticStreamSerializationAllowed = 1;
    attributes_[2].id = cudaLaunchAttributeCooperative;
    attributes_[2].val.cooperative = 1;
    config_ = {grid, threads, static_cast<size_t>(shared_bytes), stream, attributes_, 2};
  }
  DependentLaunch(const DependentLaunch&) = delete;

  template <class Kernel>
  int resident_clusters(Kernel kernel) const {
    int clusters;
    check(cudaOccupancyMaxActiveClusters(&clusters, kernel, &config_));
    if (clusters == 0) fail("%s", "no cluster of this kernel fits on the device");
    return clusters;
  }

  template <class Kernel, class... Args>
  void operator()(Kernel kernel, const Args&... args) const {
    check(launch(false, kernel, args...));
  }

  // For blocks that wait for each other: the driver runs all at once, or else none, and then this is false.
  template <class Kernel, class... Args>
  [[nodiscard]] bool all_at_once(Kernel kernel, const Args&... args) const {
    const cudaError_t status = launch(true, kernel, args...);
    if (status != cudaErrorCooperativeLaunchTooLarge) return check(status), true;
    cudaGetLastError();  // or torch would find it
    return false;
  }

 private:
  template <class Kernel, class... Args>
  cudaError_t launch(bool is_cooperative, Kernel kernel, const Args&... args) const {
    cudaLaunchConfig_t config = config_;
    config.numAttrs += is_cooperative;
    // A plain launch is scheduled faster than clusters of one block.
    const auto& cluster = attributes_[0].val.clusterDim;
    if (cluster.x * cluster.y * cluster.z == 1) ++config.attrs, --config.numAttrs;
    return cudaLaunchKernelEx(&config, kernel, args...);
  }

  cudaLaunchAttribute attributes_[3] = {};
  cudaLaunchConfig_t config_;
};

template <auto kKernel>
void allow_shared_bytes(int bytes) {
  static PerDevice allowed;
  allowed.get([&] {
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
    return bytes;
  });
}

}  // namespace fv
