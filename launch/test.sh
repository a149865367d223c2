#!/usr/bin/env bash
# Installs into .venv, and runs the tests. Arguments go to pytest.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"
start_processes_quickly
environment test
cd "$root"
exec "$python" -m pytest --numprocesses=2 --dist=loadfile "$@"
