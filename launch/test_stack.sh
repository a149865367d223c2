#!/usr/bin/env bash
# Trains, and runs the core tests, on the `oldest` or the `newest` supported stack, in an environment of its own.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"

case "${1:-}" in
  oldest) # Every lower bound that we declare, those of the extras too, and Colab's protobuf.
    version=3.11
    pins=($(grep -hoE '^ *[][A-Za-z_0-9-]+>=[0-9.]+' "$root/requirements.txt" "$root/setup.cfg" | sed 's/>=/==/') "protobuf==5.29.*") ;;
  newest) # What a user gets today: nothing is pinned.
    version=3.14
    export XLA_FLAGS="${XLA_FLAGS:-}" # Programs are optimised as users' are: see tests/compiling.py.
    pins=(--upgrade) ;;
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
rm -f "$ADACAL_VENV"/.installed-* # New releases may have come out since.
environment test "${pins[@]}"
scratch="$(mktemp -d)"
(cd "$scratch" && "$ADACAL_VENV/bin/adacal" train --epochs=2)
rm -r "$scratch"
cd "$root"
if [[ "$*" != *tests/* ]]; then
  set -- tests/{metrics/test_state.py,controller,posthoc/test_calibrate.py,predictions,serving,test_promises.py} \
    tests/{runs/test_own_parts.py,models/test_models.py,_io,test_sklearn.py} "$@"
fi
exec "$python" -m pytest --numprocesses=2 --dist=loadfile "$@"
