#!/usr/bin/env bash
# Makes a wheel with compiled kernels inside, for machines that have no compiler. It needs no GPU.
#   scripts/build_wheel.sh OUTPUT_FOLDER [arguments of `python -m fused_vendor build`]
set -euo pipefail
if [[ $# == 0 || $1 == -* ]]; then
  echo "usage: $0 OUTPUT_FOLDER [build arguments]" >&2
  exit 2
fi
output=$(realpath -m "$1")
shift
source "$(dirname "$0")/environment.sh"
activate
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp -r "$root"/{fused_vendor,benchmarks,cpp,triton_kernels,pyproject.toml,setup.py,README.md,LICENSE} "$work"
python -m fused_vendor build "$@" --export "$work/fused_vendor/prebuilt"
python -m pip wheel --quiet --no-deps --wheel-dir "$output" "$work"
ls "$output"/fused_vendor-*.whl
