#!/usr/bin/env bash
# Sets up and runs ruff, mypy, import-linter and clang-format.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
activate bench lint
cd "$root"
python -m ruff check .
python -m ruff format --check .
python -m mypy
python -c "from importlinter.cli import lint_imports_command as lint; lint()" --no-cache
find cpp -type f -print0 | xargs -0 python -c "import clang_format; clang_format.clang_format()" --dry-run --Werror
