// Launching kernels, with clusters and programmatic dependent launch on Hopper.
#pragma once

#include <atomic>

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
    if (values_[device] == 0) values_[device] = compute();
    return values_[device];
  }

 private:
  static constexpr int kDevices = 64;
  std::atomic<int> values_[kDevices] = {};
};

// The kernel may start before its predecessor ends: it must call wait_for_previous_kernel() before it
// reads or writes global memory.
class DependentLaunch {
 public:
  DependentLaunch(int64_t blocks, int threads, int cluster, int shared_bytes, cudaStream_t stream) {
    if (blocks > INT32_MAX) throw std::runtime_error("the problem needs more than 2^31 blocks");
    attributes_[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes_[0].val.programmaticStreamSerializationAllowed = 1;
    attributes_[1].id = cudaLaunchAttributeClusterDimension;
    attributes_[1].val.clusterDim = {static_cast<unsigned>(cluster), 1, 1};
    config_ = {dim3(blocks), dim3(threads), static_cast<size_t>(shared_bytes), stream, attributes_, 2};
  }
  DependentLaunch(const DependentLaunch&) = delete;

  // A plain launch is scheduled faster than clusters of one, but it must not use cluster instructions.
  DependentLaunch& without_clusters_if(bool plain) {
    if (plain) config_.numAttrs = 1;
    return *this;
  }

  template <class Kernel>
  int resident_clusters(Kernel kernel) const {
    int clusters;
    check(cudaOccupancyMaxActiveClusters(&clusters, kernel, &config_));
    if (clusters == 0) throw std::runtime_error("no cluster of this kernel fits on the device");
    return clusters;
  }

  template <class Kernel, class... Args>
  void operator()(Kernel kernel, const Args&... args) const {
    check(cudaLaunchKernelEx(&config_, kernel, args...));
  }

 private:
  cudaLaunchAttribute attributes_[2] = {};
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
