#!/usr/bin/env bash
# Sets up and runs the tests, with the GPU's if there is one. Arguments go to pytest.
# `-m thorough` runs the rest: the same kernels compiled in further variants.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
activate bench test
cd "$root"
unset PYTHONDONTWRITEBYTECODE # or each process that a test starts would compile the package again
exec python -m pytest -q --numprocesses auto --maxprocesses 12 --dist loadgroup -m "not thorough" "$@"
