#!/usr/bin/env bash
# Installs the committed project from a git URL, a zip and a wheel, and checks it away from the checkout. The
# kernels are compiled by NVIDIA's wheels, as on a machine with no CUDA toolkit.
# torch comes from PYTHON, if that has one.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH PYTHONDONTWRITEBYTECODE
export CUDA_HOME="$work/no toolkit" FUSED_VENDOR_CACHE_DIR="$work/kernel cache"

"${PYTHON:-python3}" "$root/scripts/prepare_environment.py" "$work/base" test
python="$work/base/bin/python"
"$python" -m pip install --quiet build

git clone --quiet "$root" "$work/source"
"$python" -m build --outdir "$work/dist" "$work/source" > /dev/null # the wheel is made from the sdist
cp -r "$work/source/tests" "$work/source/pyproject.toml" "$work"
rm -rf "$work/source"
cd "$work"

install_and_list() {
  "$python" -m pip install --quiet --no-deps --force-reinstall "$1" >&2 &&
    "$python" -m pip show --files fused-vendor | grep -v 'dist-info\|\.pyc'
}
git -C "$root" archive --prefix=source/ --output "$work/source.zip" HEAD
from_git=$(install_and_list "git+file://$root")
from_zip=$(install_and_list source.zip)
from_wheel=$(install_and_list dist/*.whl)
diff <(echo "$from_git") <(echo "$from_wheel")
diff <(echo "$from_zip") <(echo "$from_wheel")
if echo "$from_wheel" | sed '1,/^Files:/d' | grep -v '^ *fused_vendor/'; then
  echo "These files install outside fused_vendor." >&2
  exit 1
fi

"$python" -m fused_vendor info
"$python" -m fused_vendor build --dtype bfloat16 --shape 4096x4096x4096 16x4096x4096 --backend native cublaslt
"$python" -m fused_vendor build --dtype bfloat16 --shape 16x4096x4096 --backend cutlass
"$python" -m fused_vendor benchmark --device cpu --dtype bfloat16 --iters 3 --json results.json > /dev/null
grep --quiet '"path": "auto"' results.json
# What an install can lose: the kernels' source, their imports and the entry point.
"$python" -m pytest -q -m "not gpu and not opencl" --cases-per-test 12 tests/test_catalog.py tests/test_parity.py \
  tests/compile/test_backend.py::test_torch_finds_the_back_end_by_name_with_no_import

# A wheel with kernels inside must load them with no compiler and an empty cache.
call=(--dtype bfloat16 --shape 16x4096x4096 --backend native)
PYTHON=$python VENV="$work/base" bash "$root/scripts/build_wheel.sh" prebuilt "${call[@]}"
"$python" -m pip install --quiet --no-deps --force-reinstall prebuilt/*.whl
"$python" -m pip install --quiet --no-index prebuilt/*.whl # this torch must meet the wheel's pin
CXX=absent FUSED_VENDOR_CACHE_DIR="$work/empty" "$python" -m fused_vendor build "${call[@]}" | grep /prebuilt/
