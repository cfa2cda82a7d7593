#!/usr/bin/env bash
# Makes .venv, or brings it up to date with pyproject.toml and constraints.txt.
# PYTHON chooses the interpreter; NeMo's pins need 3.11.
set -euo pipefail
cd "$(dirname "$0")/.."
exec >&2

if cmp -s pyproject.toml .venv/installed.toml && cmp -s constraints.txt .venv/installed.txt; then exit 0; fi
echo "Installing NeMo and nemo-fim into .venv. This takes a few minutes, once; the log is .venv/install.log."
if [[ ! -x .venv/bin/pip ]]; then
  python=${PYTHON:-python3}
  if [[ -z ${PYTHON:-} ]] && python3.11 -c '' 2>/dev/null; then python=python3.11; fi
  "$python" -m venv .venv
fi

install() { .venv/bin/python -m pip install --constraint constraints.txt "$@" >>.venv/install.log 2>&1; }
fail() { tail -n 20 .venv/install.log; echo "The install failed. It is tested with Python 3.11 on Linux."; exit 1; }

torch=$(grep -o 'torch==[0-9.]*' pyproject.toml)
if [[ $(uname) == Linux ]] && ! nvidia-smi -L >/dev/null 2>&1; then
  # The default build brings gigabytes of CUDA. A configured mirror may have the CPU build; else PyTorch's own index does.
  install "$torch+cpu" || install "$torch" --index-url https://download.pytorch.org/whl/cpu || fail
fi
install --editable '.[nemo,prepare,lora,syntax,dev]' || fail
cp pyproject.toml .venv/installed.toml
cp constraints.txt .venv/installed.txt
