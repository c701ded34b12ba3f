// The fused GEMM through cuBLASLt, which takes as much of the epilogue as it can compute exactly.
//
// cuBLASLt has epilogues for column-major results only, so this computes out.T = weight @ x.T. fv_plan picks
// an algorithm once; descriptors live on the stack, so launches share no state but the handle.

#include <cublasLt.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "cublaslt_fused/finish.cuh"

namespace fv::lt {

enum class Dtype : int32_t { kFloat16, kBFloat16, kFloat32 };

// Mirrors fused_vendor/backends/cublaslt/gemm.py.
struct Params : GemmParams {
  Operand product;  // where cuBLASLt writes: the output, or the workspace after `algorithm_bytes`
  Operand x_scale, weight_scale;  // of FP8 operands: one for each row, in fp32
  Dtype dtype;
  int32_t tf32, fp8;
  int32_t fuse_bias, fuse_gelu, fuse_residual;
  int32_t finish, finish_aligned, product_in_workspace, fp32_product;
  int32_t alignments[4];    // of the weight, x, the residual and the product, in bytes
  int64_t algorithm_bytes;  // before planning, the most that the algorithm may take
  cublasLtMatmulAlgo_t algorithm;
};

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLASLt: %s", cublasLtGetStatusString(status));
}

// Setting cuBLASLt up allocates memory, which would otherwise end a graph capture.
class RelaxedCapture {
 public:
  RelaxedCapture() { fv::check(cudaThreadExchangeStreamCaptureMode(&mode_)); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

cublasLtHandle_t current_handle() {
  static std::mutex mutex;
  static std::map<int, cublasLtHandle_t> handles;
  int device;
  fv::check(cudaGetDevice(&device));
  const std::lock_guard lock(mutex);
  cublasLtHandle_t& handle = handles[device];
  if (handle == nullptr) check(cublasLtCreate(&handle));
  return handle;
}

struct Descriptors {
  cublasLtMatmulDescOpaque_t operation;
  cublasLtMatrixLayoutOpaque_t weight, x, residual, product;

  // While planning there are no operands, and only the alignment of their addresses is looked at.
  Descriptors(const Params& all, int m, bool is_planning) {
    const auto address = [&](const Operand& vector) {
      return is_planning ? reinterpret_cast<void*>(256) : vector.data;
    };
    const cudaDataType_t types[] = {CUDA_R_16F, CUDA_R_16BF, CUDA_R_32F};
    const cudaDataType_t type = types[static_cast<int>(all.dtype)];
    const cudaDataType_t in_type = all.fp8 ? CUDA_R_8F_E4M3 : type;
    const cudaDataType_t out_type = all.fp32_product ? CUDA_R_32F : type;
    check(cublasLtMatmulDescInit(&operation, all.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
                                 CUDA_R_32F));

    // To cuBLASLt, a row-major matrix is its own transpose. Returns whether it was row-major.
    const auto describe = [&](cublasLtMatrixLayoutOpaque_t& matrix, const Operand& layout, int rows) {
      const bool row_major = layout.col_stride == 1 && layout.row_stride >= all.k;
      check(row_major ? cublasLtMatrixLayoutInit(&matrix, in_type, all.k, rows, layout.row_stride)
                      : cublasLtMatrixLayoutInit(&matrix, in_type, rows, all.k, layout.col_stride));
      return row_major;
    };
    set(CUBLASLT_MATMUL_DESC_TRANSA, describe(weight, all.weight, all.n) ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_TRANSB, describe(x, all.x, m) ? CUBLAS_OP_N : CUBLAS_OP_T);
    const Operand& addend = all.fuse_residual ? all.residual : all.product;
    check(cublasLtMatrixLayoutInit(&residual, out_type, all.n, m, addend.row_stride));
    check(cublasLtMatrixLayoutInit(&product, out_type, all.n, m, all.product.row_stride));

    const cublasLtEpilogue_t epilogues[2][2] = {{CUBLASLT_EPILOGUE_DEFAULT, CUBLASLT_EPILOGUE_BIAS},
                                                {CUBLASLT_EPILOGUE_GELU, CUBLASLT_EPILOGUE_GELU_BIAS}};
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogues[all.fuse_gelu][all.fuse_bias]);
    if (all.fuse_bias) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, address(all.bias));
#if CUBLAS_VERSION >= 120900
    if (!all.fp8) return;
    set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, address(all.weight_scale));
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, address(all.x_scale));
#endif
  }

  template <class Value>
  void set(cublasLtMatmulDescAttributes_t attribute, Value value) {
    check(cublasLtMatmulDescSetAttribute(&operation, attribute, &value, sizeof(value)));
  }
};

// Takes the heuristic's choice number `rank` for a problem of `rows` rows. Returns whether there is one, and
// it can run this problem.
bool plan(Params& all, int rows, int rank) {
  if (all.fp8 && (CUBLAS_VERSION < 120900 || cublasLtGetVersion() < 120900)) return false;
  const RelaxedCapture relaxed;
  const size_t workspace_limit = all.algorithm_bytes;
  cublasLtMatmulPreferenceOpaque_t preference;
  check(cublasLtMatmulPreferenceInit(&preference));
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof(value)));
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_limit);
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, all.alignments[0]);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, all.alignments[1]);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, all.alignments[2]);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, all.alignments[3]);

  Descriptors model(all, rows, true);
  cublasLtMatmulHeuristicResult_t results[16];
  int found = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      current_handle(), &model.operation, &model.weight, &model.x, &model.residual, &model.product,
      &preference, std::min(rank + 1, 16), results, &found);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE) return false;
  check(status);
  if (found <= rank) return false;

  all.algorithm = results[rank].algo;
  cublasLtMatmulHeuristicResult_t result = results[rank];
  if (rows != all.m) {
    Descriptors real(all, all.m, true);
    const cublasStatus_t fits =
        cublasLtMatmulAlgoCheck(current_handle(), &real.operation, &real.weight, &real.x, &real.residual,
                                &real.product, &all.algorithm, &result);
    if (fits != CUBLAS_STATUS_SUCCESS || result.workspaceSize > workspace_limit) return false;
  }
  all.algorithm_bytes = ceil_div(result.workspaceSize, 256) * 256;
  return true;
}

template <class T>
void run(const Params& all, void* workspace, cudaStream_t stream) {
  Operand product = all.product;
  product.data =
      all.product_in_workspace ? static_cast<char*>(workspace) + all.algorithm_bytes : all.out.data;
  Descriptors matrices(all, all.m, false);
  const float alpha = 1;
  const float beta = all.fuse_residual;
  {
    const RelaxedCapture relaxed;
    const auto multiply = [&](const cublasLtMatmulAlgo_t& algorithm) {
      return cublasLtMatmul(
          current_handle(), &matrices.operation, &alpha, all.weight.data, &matrices.weight, all.x.data,
          &matrices.x, &beta, all.fuse_residual ? all.residual.data : product.data, &matrices.residual,
          product.data, &matrices.product, &algorithm, workspace, all.algorithm_bytes, stream);
    };
    cublasStatus_t status = multiply(all.algorithm);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) {  // It was planned for more rows, and refuses these.
      Params exact = all;
      if (plan(exact, all.m, 0)) status = multiply(exact.algorithm);
    }
    check(status);
  }
  if (!all.finish) return;

  GemmParams rest = all;
  if (all.fuse_bias) rest.bias.data = nullptr;
  if (all.fuse_gelu) rest.activation = Activation::kNone;
  const auto second = rest.fp32_out      ? finish<T, float, float>
                      : all.fp32_product ? finish<T, float, T>
                                         : finish<T, T, T>;
  second(rest, product, all.finish_aligned, stream);
}

void launch(const Params& all, void* workspace, cudaStream_t stream) {
  constexpr decltype(&run<float>) kByDtype[] = {run<float16>, run<bfloat16>, run<float32>};
  kByDtype[static_cast<int>(all.dtype)](all, workspace, stream);
}

}  // namespace fv::lt

FV_DEFINE_LIBRARY(fv::lt::Params, fv::lt::launch)

// Fills in params->algorithm and params->algorithm_bytes, for the current device.
FV_EXPORT const char* fv_plan(fv::lt::Params* params, int rows, int rank, int* found) {
  return fv::error_of([&] { *found = fv::lt::plan(*params, rows, rank); });
}
