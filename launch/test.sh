#!/usr/bin/env bash
# Installs into .venv, and runs the tests. `--all`, as the first argument, adds those of tests/end_to_end,
# which run the commands, whole sweeps, the notebooks and a built wheel. Other arguments go to pytest.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"
start_processes_quickly
environment test
cd "$root"
if [ "${1:-}" = --all ]; then
  shift
else
  set -- --ignore=tests/end_to_end "$@"
fi
exec "$python" -m pytest --numprocesses=2 --dist=loadfile "$@"
