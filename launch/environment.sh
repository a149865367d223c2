# shellcheck shell=bash
# Sourced by the other scripts. `environment EXTRA [PIP_ARGUMENTS...]` makes a virtual environment, installs
# this checkout into it with that extra, and sets $python. It does nothing again while nothing has changed.
# PYTHON names the interpreter to build from, and ADACAL_VENV the folder (default: .venv in the checkout).
# ADACAL_UV names a uv program to install with. It is quicker than pip, but reads none of pip's settings.

root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"

# For the tests, which start many processes: make bytecode of what they import alone, keep it, and fault
# memory in by huge pages.
start_processes_quickly() {
  unset PYTHONDONTWRITEBYTECODE
  export PIP_COMPILE=false
  export GLIBC_TUNABLES="${GLIBC_TUNABLES:-glibc.malloc.hugetlb=1}"
}

environment() {
  local extra="$1" venv="${ADACAL_VENV:-$root/.venv}" base="${PYTHON:-python3}" stamp
  shift
  python="$venv/bin/python"
  if ! "$python" -m pip --version >/dev/null 2>&1; then
    if ! "$base" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "Python 3.11 or newer is needed, and '$base' is not that. Name one with PYTHON=..." >&2
      return 1
    fi
    "$base" -m venv "$venv"
  fi
  stamp="$venv/.installed-$({ echo "$root $extra $*"; cat "$root/requirements.txt" "$root/setup.cfg"; } | cksum | cut -d' ' -f1)"
  if [ ! -e "$stamp" ]; then
    echo "Installing into $venv" >&2
    set -- install --quiet --editable "$root${extra:+[$extra]}" "$@"
    if [ -n "${ADACAL_UV:-}" ]; then
      "$ADACAL_UV" pip "$@" --python "$python"
    else
      "$python" -m pip "$@"
    fi
    touch "$stamp"
  fi
}
