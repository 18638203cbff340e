#!/bin/sh
# Usage: scripts/install.sh VENV, in the repository root. `make install` runs it.
# Creates the virtual environment VENV with the Python in .python-version, and installs
# Boresight into it at the versions in constraints.txt.
set -eu

venv=$1
python_version=$(cat .python-version)
local_uv=$PWD/.uv

is_usable_uv() {
  "$1" pip install --help 2>/dev/null | grep -q -e --torch-backend
}

# Runs in /, because here a pyenv shim reads .python-version and fails if pyenv lacks that version.
bootstrap_uv() (
  requirement=$(grep '^uv==' constraints.txt)
  cd /
  for python in python3 python /usr/bin/python3; do
    rm -rf "$local_uv"
    if "$python" -m pip --version >/dev/null 2>&1; then
      "$python" -m pip install --quiet --target "$local_uv" "$requirement" && return
    elif "$python" -m venv "$local_uv" >/dev/null 2>&1; then
      "$local_uv/bin/pip" install --quiet "$requirement" && return
    fi
  done
  echo "Cannot install uv with the pip of any Python on the PATH. Install uv, or Python's pip" \
    "(Debian: apt install python3-venv), and run make again." >&2
  return 1
)

uv=uv
if ! is_usable_uv "$uv"; then
  uv=$local_uv/bin/uv
  is_usable_uv "$uv" || bootstrap_uv
fi

if ! "$venv/bin/python" --version 2>/dev/null | grep -q -F "Python $python_version."; then
  echo "Creating $venv with Python $python_version." >&2
  # uv downloads the interpreter if none is installed. Only a virtual environment is cleared.
  set --
  [ ! -f "$venv/pyvenv.cfg" ] || set -- --clear
  "$uv" venv --quiet --seed --no-project --python "$python_version" "$@" "$venv"
fi

set -- --python "$venv/bin/python" --constraint constraints.txt

# On Linux, PyPI's PyTorch depends on CUDA. The CPU build is only on PyTorch's own index.
if [ "$(uname -s)" = Linux ] && [ -z "${UV_TORCH_BACKEND:-}" ] && ! nvidia-smi -L >/dev/null 2>&1; then
  if echo torch | UV_HTTP_RETRIES=0 UV_HTTP_TIMEOUT=10 \
    "$uv" pip compile - --no-deps --torch-backend cpu "$@" >/dev/null 2>&1; then
    set -- "$@" --torch-backend cpu
  else
    echo "PyTorch's CPU index is unavailable: installing the larger default build." >&2
  fi
fi

echo "Installing Boresight and its dependencies into $venv." >&2
"$uv" pip install --quiet "$@" --editable ".[cluster,dev,mavlink,sim]"

# uv writes no bytecode. Importing compiles what most commands load, a fraction of what is installed.
"$venv/bin/python" -c "import boresight.app.cli, boresight.app.registry, torch"
