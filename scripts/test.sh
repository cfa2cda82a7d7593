#!/usr/bin/env bash
# Sets up .venv and runs the tests. --quick leaves out the slow ones; other arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
if [[ ${1:-} == --quick ]]; then
  shift
  set -- -m 'not (slow or hub or gpu or nemo_checkout or browser or humaneval or real_tokenizers or llama_cpp or last_release)' "$@"
fi
exec .venv/bin/python -m pytest -q --numprocesses 2 --dist loadfile "$@"
