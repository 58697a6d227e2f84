#!/usr/bin/env bash
# Install this checkout into .venv312: Python 3.12, and so megatron-core 0.21, with the oldest torch and transformers
# that pyproject.toml allows. That torch is PyPI's CUDA build, as on a GPU host. Prints that Python's path.
set -euo pipefail
cd "$(dirname "$0")/.."
prefix=$PWD/.venv312

floor() { sed -n "s/^ *\"$1>=\([0-9.]*\).*/$1==\1/p" pyproject.toml; }

# The interpreter of that torch's Triton fails with numpy 2.4.
packages=("$(floor torch)" "$(floor transformers)" 'numpy<2.4' hypothesis pytest pytest-xdist peft)

if [[ $(cat "$prefix/.packages" 2>/dev/null) != "${packages[*]}" ]]; then
  rm -rf "$prefix"
  if command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge python=3.12 pip
  else
    python3.12 -m venv "$prefix"
  fi
fi >&2
if [[ ! $prefix/.packages -nt pyproject.toml ]]; then
  "$prefix/bin/python" -m pip install --quiet --editable . "${packages[@]}" >&2
  echo "${packages[*]}" >"$prefix/.packages"
fi
echo "$prefix/bin/python"
