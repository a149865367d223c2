#!/usr/bin/env bash
# Installs into .venv, and trains on the embedded data. Flags go to `python -m adacal_jax.main`.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"
environment ""
exec "$python" -m adacal_jax.main "$@"
