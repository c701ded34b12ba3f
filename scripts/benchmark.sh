#!/usr/bin/env bash
# Sets up and runs the benchmark. Arguments go to benchmarks.run_all.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
activate bench
exec python -m benchmarks.run_all "$@"
