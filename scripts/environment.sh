# Sourced by the other scripts. `activate EXTRA...` prepares the environment and puts it on the PATH.
# PYTHON names the interpreter to build on, and VENV the folder, by default .venv in the checkout.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

activate() {
  local folder
  folder=$(realpath -m "${VENV:-$root/.venv}")
  "${PYTHON:-python3}" "$root/scripts/prepare_environment.py" "$folder" "$@"
  export PATH="$folder/bin:$PATH" PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"
}
