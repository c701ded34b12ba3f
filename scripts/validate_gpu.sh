#!/usr/bin/env bash
# Builds the tests' kernels, then runs the GPU tests, compute-sanitizer, the fuzzer and the benchmarks.
# It fails if a GPU test is skipped. Only the stage `build` works without a GPU.
#   scripts/validate_gpu.sh OUTPUT_FOLDER [STAGE...]
set -euo pipefail
stages=(build tests sanitizer fuzz gemm-bfloat16 gemm-float16 fp8 int4 mlp rows awkward attention moe extras
  end-to-end serving cost-model)
if [[ $# == 0 ]]; then
  echo "usage: $0 OUTPUT_FOLDER [STAGE...], with stages from: ${stages[*]}" >&2
  exit 2
fi
output=$(realpath -m "$1")
shift
for stage; do
  [[ " ${stages[*]} " == *" $stage "* ]] || { echo "$stage is not one of: ${stages[*]}" >&2; exit 2; }
done
(($#)) && stages=("$@")

source "$(dirname "$0")/environment.sh"
activate bench test
cd "$root"
mkdir -p "$output"

benchmark() { python -m benchmarks.run_all --device cuda --json "$output/$stage.json" "$@"; }

run_stage() {
  local pytest=(python -m pytest -q --require-gpu)
  case $stage in
    build) python -m tests.build_ahead ;;
    tests)
      # Every core runs tests already, so Inductor needs no pool of compilers in each process.
      TORCHINDUCTOR_COMPILE_THREADS=1 "${pytest[@]}" -m gpu --numprocesses logical --maxprocesses 16 --dist loadgroup \
        --record-runs="$output/gpu_runs.json" --log-results="$output/results.log"
      ;;
    sanitizer)
      # Without torch's allocator, a stray access leaves its allocation and is seen.
      PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --error-exitcode 1 \
        "${pytest[@]}" -m sanitize --numprocesses auto --maxprocesses 8
      ;;
    fuzz)
      python -m tests.fuzz --backend triton --seconds "${FUZZ_SECONDS:-240}" --least-calls 5000 &&
        python -m tests.fuzz --backend native cutlass cublaslt auto torch --least-calls 500 --build-cutlass \
          --seconds "$((${FUZZ_SECONDS:-240} / 2))"
      ;;
    gemm-*) benchmark --suite gemm --dtype "${stage#gemm-}" ;;
    cost-model) python -m benchmarks.cost_model.validate "$output/$stage.jsonl" ;;
    mlp) benchmark --suite mlp ;;
    *) benchmark --suite "$stage" --dtype bfloat16 ;;
  esac
}

failed=()
for stage in "${stages[@]}"; do
  run_stage 2>&1 | tee "$output/$stage.log" || failed+=("$stage")
done
if ((${#failed[@]})); then
  echo "Failed: ${failed[*]}" >&2
  exit 1
fi
