// Turns a kernel library's fv_launch into a Python callable that takes tensors, and reads a call's tensors
// several times as fast as Python can.
//
// This is the only file that includes torch, so that kernels compile quickly and do not depend on its ABI.
// pybind11 builds the callable; the call itself uses CPython's fast calling convention, as it runs per
// launch.

#include <ATen/EmptyTensor.h>
#include <ATen/cuda/EmptyTensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/accumulate.h>
#include <cuda.h>
#include <dlfcn.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

namespace {

namespace py = pybind11;

constexpr size_t kMaxParamsBytes = 2048;

using LaunchFunction = const char* (*)(const void* params, void* workspace, cudaStream_t stream);

// An offset says where in the library's params a tensor's address goes.
struct OutputSpec {
  size_t offset;
  bool follows_rows;  // whether the first input's leading dimensions come before `shape`
  std::vector<int64_t> shape;
  c10::ScalarType dtype;
  std::vector<size_t> order;  // its dimensions in memory, outermost first, if not as in `shape`
};

// Where the first input's sizes go, in a launcher that serves any.
struct RowFields {
  std::optional<size_t> count, stride;
  std::vector<size_t> lengths;  // these get the last of its leading dimensions
};

// A new thread has no CUDA context until the runtime needs one, but kernels may first call the driver, to
// encode a tensor map for example. A context that is current already may be a green one, and must stay.
void bind_context(c10::DeviceIndex device) {
  // Looked up at run time, so that the binding loads where there is no driver.
  static const auto get_current = reinterpret_cast<decltype(&cuCtxGetCurrent)>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuCtxGetCurrent"));
  CUcontext current = nullptr;
  if (get_current != nullptr) get_current(&current);
  if (current == nullptr) C10_CUDA_CHECK(cudaSetDevice(device));
}

struct Launcher {
  std::string name;
  LaunchFunction launch;
  std::string params;
  std::vector<size_t> input_offsets;
  RowFields row_fields;
  std::vector<OutputSpec> outputs;
  c10::Device device;
  int64_t workspace_bytes;

  at::Tensor allocate(c10::IntArrayRef shape, c10::ScalarType dtype) const {
    if (device.is_cuda()) return at::detail::empty_cuda(shape, dtype, device, std::nullopt);
    return at::detail::empty_cpu(shape, dtype);
  }

  at::Tensor allocate(c10::IntArrayRef shape, const OutputSpec& output) const {
    at::Tensor tensor = allocate(shape, output.dtype);
    if (output.order.empty()) return tensor;
    c10::DimVector strides(shape.size());
    int64_t stride = 1;
    for (auto dim = output.order.rbegin(); dim != output.order.rend(); stride *= shape[*dim++])
      strides[*dim] = stride;
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides);
    return tensor;
  }

  const at::Tensor& unpack(PyObject* object, size_t position) const {
    TORCH_CHECK_TYPE(THPVariable_Check(object), name, ": argument ", position,
                     " must be a tensor or None, got ", Py_TYPE(object)->tp_name);
    const at::Tensor& tensor = THPVariable_Unpack(object);
    TORCH_CHECK_VALUE(tensor.device() == device, name, ": argument ", position, " is on ", tensor.device(),
                      " and must be on ", device);
    return tensor;
  }

  py::object operator()(PyObject* const* args, size_t count) const {
    const size_t inputs = input_offsets.size();
    TORCH_CHECK_TYPE(count >= inputs && count <= inputs + outputs.size(), name, " takes ", inputs,
                     " inputs and up to ", outputs.size(), " outputs, got ", count, " arguments");
    c10::cuda::OptionalCUDAGuard guard;
    cudaStream_t stream = nullptr;
    if (device.is_cuda()) {
      guard.set_index(device.index());
      bind_context(device.index());
      stream = c10::cuda::getCurrentCUDAStream(device.index()).stream();
    }

    // Threads share a launcher, so each call fills in a copy.
    alignas(std::max_align_t) char filled[kMaxParamsBytes];
    std::memcpy(filled, params.data(), params.size());
    const auto fill = [&](size_t offset, auto value) { std::memcpy(filled + offset, &value, sizeof(value)); };
    for (size_t i = 0; i < inputs; ++i) {
      if (args[i] != Py_None) fill(input_offsets[i], unpack(args[i], i).const_data_ptr());
    }
    c10::IntArrayRef leading;
    if (row_fields.count) {
      const at::Tensor& first = unpack(args[0], 0);
      leading = first.sizes().slice(0, first.dim() - 1);
      const int64_t rows = c10::multiply_integers(leading);
      TORCH_CHECK_VALUE(rows > 0 && rows <= INT32_MAX, name, " cannot take ", rows, " rows");
      fill(*row_fields.count, static_cast<int32_t>(rows));
      for (const size_t offset : row_fields.lengths)
        fill(offset, leading.empty() ? int64_t{1} : leading.back());
      // The innermost dimension that has several rows decides.
      for (size_t dim = 0; row_fields.stride && dim < leading.size(); ++dim) {
        if (leading[dim] > 1) fill(*row_fields.stride, first.stride(dim));
      }
    }
    c10::SmallVector<py::object, 4> results;
    for (const OutputSpec& output : outputs) {
      const size_t i = inputs + results.size();
      c10::DimVector shape(output.follows_rows ? leading : c10::IntArrayRef());
      shape.append(output.shape.begin(), output.shape.end());
      PyObject* object =
          i < count && args[i] != Py_None ? Py_NewRef(args[i]) : THPVariable_Wrap(allocate(shape, output));
      if (object == nullptr) throw python_error();
      results.push_back(py::reinterpret_steal<py::object>(object));
      fill(output.offset, unpack(object, i).mutable_data_ptr());
    }
    // The allocator reuses memory in stream order, so the workspace may be freed once the launch is queued.
    const at::Tensor workspace = workspace_bytes > 0 ? allocate({workspace_bytes}, at::kByte) : at::Tensor();
    void* scratch = workspace.defined() ? workspace.mutable_data_ptr() : nullptr;

    const char* error;
    {
      py::gil_scoped_release release;  // A launch blocks while the device's queue is full.
      error = launch(filled, scratch, stream);
    }
    TORCH_CHECK(error == nullptr, name, ": ", error);

    if (results.size() == 1) return std::move(results[0]);
    py::tuple tuple(results.size());
    for (size_t i = 0; i < results.size(); ++i) tuple[i] = std::move(results[i]);
    return std::move(tuple);
  }
};

PyObject* call(PyObject* capsule, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  const auto* launcher = static_cast<const Launcher*>(PyCapsule_GetPointer(capsule, nullptr));
  return (*launcher)(args, count).release().ptr();
  END_HANDLE_TH_ERRORS
}

PyMethodDef call_definition = {"launch", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call)),
                               METH_FASTCALL, nullptr};

py::object as_function(std::unique_ptr<Launcher> launcher) {
  py::capsule owner(launcher.release(), [](void* pointer) { delete static_cast<Launcher*>(pointer); });
  PyObject* function = PyCFunction_New(&call_definition, owner.ptr());
  if (function == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(function);
}

// A device index of -1 means host memory, as in Tensor.get_device().
py::object make_launcher(
    const std::string& name, uintptr_t address, const std::string& params,
    const std::vector<size_t>& input_offsets, std::optional<size_t> rows_offset,
    std::optional<size_t> stride_offset, const std::vector<size_t>& length_offsets,
    const std::vector<std::tuple<size_t, bool, std::vector<int64_t>, py::object>>& outputs, int device_index,
    int64_t workspace_bytes, const std::vector<size_t>& order) {
  if (params.size() > kMaxParamsBytes) throw py::value_error(name + ": its params are too large");
  const c10::Device device =
      device_index < 0 ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, device_index);
  const RowFields row_fields = {rows_offset, stride_offset, length_offsets};
  const auto launch = reinterpret_cast<LaunchFunction>(address);
  auto launcher = std::make_unique<Launcher>(
      Launcher{name, launch, params, input_offsets, row_fields, {}, device, workspace_bytes});
  for (const auto& [offset, follows_rows, shape, dtype] : outputs) {
    if (!THPDtype_Check(dtype.ptr()))
      throw py::type_error(name + ": an output's dtype must be a torch.dtype");
    launcher->outputs.push_back(
        {offset, follows_rows, shape, reinterpret_cast<THPDtype*>(dtype.ptr())->scalar_type, {}});
  }
  if (!order.empty()) {
    OutputSpec& first = launcher->outputs.at(0);
    std::vector<size_t> dims(first.shape.size());
    std::iota(dims.begin(), dims.end(), 0);
    if (first.follows_rows || !std::is_permutation(order.begin(), order.end(), dims.begin(), dims.end()))
      throw py::value_error(name + ": order must list each dimension of an output of fixed shape");
    first.order = order;
  }
  return as_function(std::move(launcher));
}

// A copy of a launcher, with other params and other sizes of its outputs.
py::object refit(py::handle function, const py::bytes& params, std::vector<std::vector<int64_t>> shapes) {
  PyObject* object = function.ptr();
  if (!PyCFunction_Check(object) || PyCFunction_GET_FUNCTION(object) != call_definition.ml_meth)
    throw py::type_error("only a launcher can be refitted");
  const auto& old =
      *static_cast<const Launcher*>(PyCapsule_GetPointer(PyCFunction_GET_SELF(object), nullptr));
  auto launcher = std::make_unique<Launcher>(old);
  launcher->params = params;
  bool is_alike = launcher->params.size() == old.params.size() && shapes.size() == old.outputs.size();
  for (size_t i = 0; is_alike && i < shapes.size(); ++i) {
    is_alike = shapes[i].size() == old.outputs[i].shape.size();
    launcher->outputs[i].shape = std::move(shapes[i]);
  }
  if (!is_alike)
    throw py::value_error(old.name + ": the params' size and the outputs' ranks must stay the same");
  return as_function(std::move(launcher));
}

// Tracers, dispatch modes and transforms each include a key, and autocast stops excluding one.
bool is_thread_observed() {
  const auto keys = c10::impl::tls_local_dispatch_key_set();
  return (keys.included_ | c10::default_included_set) != c10::default_included_set ||
         !keys.excluded_.has_all(c10::default_excluded_set);
}

// Null unless it is a plain array of values that autograd does not follow.
const at::Tensor* as_ordinary(PyObject* object) {
  if (!THPVariable_CheckExact(object)) return nullptr;
  const at::Tensor& tensor = THPVariable_Unpack(object);
  if (tensor.layout() != at::kStrided || tensor.is_nested() || !tensor.has_storage()) return nullptr;
  const bool is_followed =
      (c10::GradMode::is_enabled() && tensor.requires_grad()) || tensor._fw_grad(0).defined();
  return is_followed ? nullptr : &tensor;
}

// For a tuple of tensors and Nones: bytes that hold what runtime/plan_cache.py would read from each. It gives
// None for any call that a part of torch may have to see, which runtime/observers.py then judges.
PyObject* pack(PyObject*, PyObject* tensors) {
  if (!PyTuple_Check(tensors) || is_thread_observed()) Py_RETURN_NONE;
  c10::SmallVector<int64_t, 96> words;
  try {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tensors); ++i) {
      PyObject* object = PyTuple_GET_ITEM(tensors, i);
      if (object == Py_None) {
        words.push_back(-1);
        continue;
      }
      const at::Tensor* ordinary = as_ordinary(object);
      if (ordinary == nullptr) Py_RETURN_NONE;
      const at::Tensor& tensor = *ordinary;
      const c10::Device device = tensor.device();
      const auto misalignment = reinterpret_cast<uintptr_t>(tensor.data_ptr()) % 16;
      int64_t word = tensor.dim();
      for (const uint8_t byte : {uint8_t(tensor.scalar_type()), uint8_t(device.type()),
                                 uint8_t(device.index()), uint8_t(misalignment), uint8_t(tensor.is_neg())})
        word = word << 8 | byte;
      words.push_back(word);
      words.append(tensor.sizes().begin(), tensor.sizes().end());
      words.append(tensor.strides().begin(), tensor.strides().end());
    }
  } catch (const std::exception&) {  // The op's checks give the clearer error.
    Py_RETURN_NONE;
  }
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words.data()), words.size_in_bytes());
}

PyMethodDef plain_functions[] = {{"pack", pack, METH_O, nullptr}, {}};

}  // namespace

PYBIND11_MODULE(fused_vendor_binding, module) {
  module.def("make_launcher", &make_launcher);
  module.def("refit", &refit);
  if (PyModule_AddFunctions(module.ptr(), plain_functions) != 0) throw py::error_already_set();
}
