#!/usr/bin/env bash
# Sets up and runs the tests, with the GPU's if there is one. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
activate bench test
cd "$root"
exec python -m pytest -q --numprocesses auto --maxprocesses 12 --dist loadgroup "$@"
