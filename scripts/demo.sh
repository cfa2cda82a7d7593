#!/usr/bin/env bash
# Sets up .venv and runs `nemo-fim demo` with the given arguments.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh"
exec "$root/.venv/bin/nemo-fim" demo "$@"
