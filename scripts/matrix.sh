#!/usr/bin/env bash
# Runs the tests of each named stack, or of all, on the CPU. Their environments are made once, in .stacks.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
stacks=$PWD/.stacks

# Runs its arguments unless they have succeeded before. pip's --target keeps a stack's packages apart from its base's.
once() {
  local marker
  marker=$stacks/done-$(printf '%s' "$*" | cksum | cut -d' ' -f1)
  [[ -e $marker ]] && return
  mkdir -p "$stacks"
  "$@" >>"$stacks/install.log" 2>&1 || { tail -n 20 "$stacks/install.log"; exit 1; }
  touch "$marker"
}

python312=$stacks/py312/bin/python
make_python312() {
  if command -v micromamba >/dev/null; then
    micromamba create -y -p "$stacks/py312" -c conda-forge python=3.12 pytorch-cpu=2.13 pip numpy
  else
    python3.12 -m venv "$stacks/py312"
    "$python312" -m pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
  fi
}
mcore_021() {
  once make_python312
  once "$python312" -m pip install megatron-core==0.21.0 triton psutil 'transformers>=5.21,<5.24' sentencepiece protobuf \
    omegaconf hypothesis pytest pytest-timeout --editable '.[syntax]'
}

for stack in ${@:-mcore-0.13.1 mcore-0.15.3 mcore-0.16.1 mcore-0.21 nemo-2.7 bridge-0.8}; do
  echo "== $stack"
  case $stack in
    mcore-0.13.1)
      .venv/bin/python -m pytest -q tests/datasets
      ;;
    mcore-0.15.3 | mcore-0.16.1)
      once .venv/bin/pip install --no-deps --target "$stacks/$stack" "megatron-core==${stack#mcore-}"
      PYTHONPATH=$stacks/$stack .venv/bin/python -m pytest -q tests/datasets
      ;;
    mcore-0.21)
      mcore_021
      "$python312" -m pytest -q tests/datasets tests/stacks/megatron_lm.py
      ;;
    *)
      echo "There is no stack $stack." >&2
      exit 2
      ;;
  esac
done
