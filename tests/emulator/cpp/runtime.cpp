// Stands in for the CUDA runtime under a kernel library, and runs each launch at once on the emulator.
// The functions named emulator_* are for Python.

#include <cuda_runtime_api.h>

#include "scheduler.h"

#pragma GCC visibility push(default)

namespace {

Call call;
std::string first_fault;
Module* latest_module;
std::map<const void*, Kernel*> kernels;  // by the address of the host's stub
uint64_t launches;
cudaLaunchConfig_t pushed_config;

template <class Body>
cudaError_t guarded(Body body) {
  try {
    return body();
  } catch (const Fault& failure) {
    if (first_fault.empty()) first_fault = failure.message;
    return cudaErrorLaunchFailure;
  }
}

Launch launch_of(const Kernel& kernel, const cudaLaunchConfig_t& config) {
  Launch launch = {{config.gridDim.x, config.gridDim.y, config.gridDim.z},
                   {config.blockDim.x, config.blockDim.y, config.blockDim.z}};
  launch.shared_bytes = config.dynamicSmemBytes;
  for (int i = 0; i < 3 && kernel.cluster[0]; ++i) launch.cluster[i] = kernel.cluster[i];
  for (unsigned i = 0; i < config.numAttrs; ++i) {
    const auto& [id, padding, value] = config.attrs[i];
    if (id == cudaLaunchAttributeClusterDimension)
      memcpy(launch.cluster, &value.clusterDim, sizeof(launch.cluster));
    if (id == cudaLaunchAttributeProgrammaticStreamSerialization)
      launch.is_dependent = value.programmaticStreamSerializationAllowed;
    if (id == cudaLaunchAttributeCooperative) launch.is_cooperative = value.cooperative;
  }
  return launch;
}

cudaError_t run(Kernel& kernel, const cudaLaunchConfig_t& config, void** arguments) try {
  Grid grid = {launch_of(kernel, config), call, call.schedule, &kernel};
  check_launch(kernel, grid);
  const uint64_t blocks = uint64_t(grid.blocks[0]) * grid.blocks[1] * grid.blocks[2];
  if (grid.is_cooperative &&
      blocks > uint64_t(resident_clusters(kernel, grid, call.sm_count)) * grid.cluster_blocks())
    return cudaErrorCooperativeLaunchTooLarge;
  decode(kernel);
  for (const Range& variable : kernel.module->variables) call.tensors.push_back({variable});
  grid.parameters.resize(round_up(kernel.parameter_bytes, 16));
  for (const Parameter& each : kernel.parameters)
    memcpy(&grid.parameters[each.offset], *arguments++, each.bytes);
  ++launches, ++call.launch;
  Scheduler(grid).run();
  if (grid.keeps_order) call.first_unfinished = call.launch;
  return cudaSuccess;
} catch (Fault& failure) {
  failure.message += "\n  in the kernel " + kernel.name + "\n  of " + kernel.module->path;
  throw;
}

CUresult encode_tiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                      const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                      const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                      CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  const char* broken = encode(map, type, rank, data, sizes, strides, box, steps, interleave, swizzle, fill);
  if (broken && first_fault.empty()) first_fault = text("invalid tensor map: %s", broken);
  return broken ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

}  // namespace

extern "C" {

// The library that is loaded next gets its kernels from this module.
void emulator_read_module(const char* path, const char* ptx) {
  latest_module = new Module{path};
  guarded([&] { return Parser(ptx, *latest_module).read_module(), cudaSuccess; });
}

// `memory` holds a start and a size for each tensor.
void emulator_prepare(int sm_count, Schedule schedule, uint64_t seed, const Range* memory, int count) {
  call = {sm_count, schedule, seed};
  for (int i = 0; i < count; ++i) call.tensors.push_back({memory[i]});
}

void emulator_settle(int tensor) { call.tensors.at(tensor).is_settled = true; }

// For PTX that has no host code: launches the only kernel of the latest module.
void emulator_launch(unsigned blocks, unsigned threads, int shared_bytes, void** arguments) {
  Kernel& kernel = latest_module->kernels.begin()->second;
  kernel.allowed_shared_bytes = shared_bytes;
  guarded([&] { return run(kernel, {blocks, threads, size_t(shared_bytes)}, arguments); });
}

// Empty if there has been none since the last call.
const char* emulator_take_fault() {
  static std::string taken;
  taken = first_fault;
  first_fault.clear();
  return taken.c_str();
}

uint64_t emulator_launches() { return launches; }

void** __cudaRegisterFatBinary(void*) { return reinterpret_cast<void**>(latest_module); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar(void**, char*, char*, const char*, int, size_t, int, int) {}
char __cudaInitModule(void**) { return 1; }

void __cudaRegisterFunction(void** module, const char* stub, char*, const char* name) {
  kernels[stub] = &reinterpret_cast<Module*>(module)->kernels.at(name);
}

unsigned __cudaPushCallConfiguration(dim3 blocks, dim3 threads, size_t shared_bytes, void*) {
  pushed_config = {blocks, threads, shared_bytes};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* blocks, dim3* threads, size_t* shared_bytes, void*) {
  *blocks = pushed_config.gridDim, *threads = pushed_config.blockDim,
  *shared_bytes = pushed_config.dynamicSmemBytes;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* stub, void** arguments) {
  return guarded([&] { return run(*kernels.at(stub), *config, arguments); });
}

cudaError_t cudaLaunchKernel(const void* stub, dim3 blocks, dim3 threads, void** arguments,
                             size_t shared_bytes, cudaStream_t) {
  return guarded([&] { return run(*kernels.at(stub), {blocks, threads, shared_bytes}, arguments); });
}

cudaError_t __cudaGetKernel(const void** kernel, const void* stub) { return *kernel = stub, cudaSuccess; }

cudaError_t __cudaLaunchKernel(const void* stub, dim3 blocks, dim3 threads, void** arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(stub, blocks, threads, arguments, shared_bytes, stream);
}

cudaError_t cudaFuncSetAttribute(const void* stub, cudaFuncAttribute attribute, int value) {
  Kernel& kernel = *kernels.at(stub);
  if (attribute == cudaFuncAttributeNonPortableClusterSizeAllowed) kernel.allows_large_clusters = value;
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  return guarded([&] {
    if (kernel.static_shared_bytes + value > kMostSharedBytes)
      fault("invalid launch: %d static and %d dynamic bytes of shared memory do not fit",
            kernel.static_shared_bytes, value);
    kernel.allowed_shared_bytes = value;
    return cudaSuccess;
  });
}

cudaError_t cudaOccupancyMaxActiveClusters(int* clusters, const void* stub,
                                           const cudaLaunchConfig_t* config) {
  const Kernel& kernel = *kernels.at(stub);
  return *clusters = resident_clusters(kernel, launch_of(kernel, *config), call.sm_count), cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* stub, int threads,
                                                                   size_t shared_bytes, unsigned) {
  return *blocks = blocks_per_sm(*kernels.at(stub), threads, shared_bytes), cudaSuccess;
}

// Libraries remember a device's occupancy, so each count of SMs is a device of its own.
cudaError_t cudaGetDevice(int* device) { return *device = call.sm_count, cudaSuccess; }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return guarded([&] {
    if (attribute != cudaDevAttrMultiProcessorCount && attribute != cudaDevAttrMaxSharedMemoryPerBlockOptin)
      fault("the emulator does not know the device attribute %d", attribute);
    *value = attribute == cudaDevAttrMultiProcessorCount ? call.sm_count : kMostSharedBytes;
    return cudaSuccess;
  });
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t) {
  return guarded([&] {
    for (const Range& range : call.tensors)
      if (uint64_t(data) >= range.start && uint64_t(data) + bytes <= range.start + range.bytes)
        return memset(data, value, bytes), cudaSuccess;
    fault("global write out of bounds: cudaMemsetAsync of %zu bytes", bytes);
  });
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult*) {
  *function = strcmp(name, "cuTensorMapEncodeTiled") == 0 ? reinterpret_cast<void*>(encode_tiled) : nullptr;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "the emulator refused the call"; }

}  // extern "C"
