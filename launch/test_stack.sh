#!/usr/bin/env bash
# Runs the core tests on the `oldest` or the `newest` supported stack, in an environment of its own.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"

case "${1:-}" in
  oldest) # Colab's TPU runtime.
    version=3.13
    pins=(jax==0.7.2 flax==0.11.2 orbax-checkpoint==0.12.4 optax==0.2.8 chex==0.1.90 absl-py==1.4.0 numpy==2.1.3) ;;
  newest)
    version=3.12
    export XLA_FLAGS="${XLA_FLAGS:-}" # Programs are optimised as users' are: see tests/compiling.py.
    pins=(jax==0.12.1 flax==0.12.12 orbax-checkpoint==0.12.13 optax==0.2.9 chex==0.1.92 absl-py==2.5.1 numpy==2.5.5) ;;
  *) echo "Usage: $0 oldest|newest [pytest arguments]" >&2; exit 2 ;;
esac
stack="$1"
shift

find_python() {
  local candidate own="$root/.venv-python$version"
  for candidate in "python$version" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python "$own/bin/python"; do
    if "$candidate" -c 'import ensurepip' 2>/dev/null; then echo "$candidate"; return; fi
  done
  if command -v micromamba >/dev/null && micromamba create -qy -p "$own" -c conda-forge "python=$version" >&2; then
    echo "$own/bin/python"
  elif command -v uv >/dev/null && uv python install "$version" >&2; then
    uv python find "$version"
  else
    return 1
  fi
}

if ! PYTHON="$(find_python)"; then
  echo "NOT TESTED: the $stack stack needs Python $version. It is not installed, and neither micromamba nor uv could get it." >&2
  exit 1
fi
ADACAL_VENV="$root/.venv-$stack"
start_processes_quickly
environment test "${pins[@]}"
cd "$root"
if [[ "$*" != *tests/* ]]; then
  set -- tests/{metrics/test_state.py,controller,posthoc/test_calibrate.py,predictions,serving,test_promises.py} \
    tests/{runs/test_own_parts.py,models/test_models.py} "$@"
fi
exec "$python" -m pytest --numprocesses=2 --dist=loadfile "$@"
