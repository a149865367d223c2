#!/usr/bin/env bash
# Runs the core tests, the speed benchmark and a short training run, and prints one table for docs/performance.md.
# It installs and downloads nothing: it needs this package's requirements and pytest. PYTHON names the interpreter.
#   launch/check_accelerator.sh            On a GPU or TPU. Its steps are cut off so that it ends within eight minutes.
#   launch/check_accelerator.sh --tiny     A rehearsal, on any device.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
python="${PYTHON:-python3}" scratch="$(mktemp -d)" status=0
trap 'rm -rf "$scratch"' EXIT
export XLA_FLAGS="${XLA_FLAGS:-}" # Programs are optimised as users' are: see tests/compiling.py.
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"

device="$("$python" -c 'import jax; d = jax.devices(); print(f"{d[0].platform}: {len(d)} × {d[0].device_kind}, jax {jax.__version__}")')" || exit
if [ "${1:-}" = --tiny ]; then
  tests=(tests/test_promises.py -k half_done) race=(--races=tiny --rounds=1) run=(--epochs=2 --width=4 --train_size=256 --eval_size=500)
elif [[ "$device" == cpu* ]]; then
  echo "JAX sees no accelerator ($device). Install jax[cuda12] or jax[tpu], or rehearse with --tiny." >&2
  exit 1
else
  tests=(tests/metrics/test_state.py tests/test_losses.py tests/controller tests/test_promises.py)
  race=(--races=vgg11 --scale=20 --precision=bfloat16) run=(--epochs=30)
fi

table="| Check on $device | Seconds | Outcome |"$'\n|---|---|---|'
# check TITLE SECONDS PATTERN COMMAND...: the outcome is the lines of its output that match the pattern.
check() {
  local title="$1" limit="$2" pattern="$3" started=$SECONDS outcome
  shift 3
  if timeout "$limit" "$@" >"$scratch/log" 2>&1; then
    outcome="$(grep -E "$pattern" "$scratch/log" | tr -s ' \n' ' ')"
  else
    outcome="FAILED with status $?" status=1
    tail -n 40 "$scratch/log" >&2
  fi
  table+=$'\n'"| $title | $((SECONDS - started)) | $outcome |"
}

# The tests' tolerances are those of float32, which an accelerator's products have only on request.
check "Core tests" 220 passed env JAX_DEFAULT_MATMUL_PRECISION=highest "$python" -m pytest -q "${tests[@]}"
check "Speed" 130 images/s "$python" benchmarks/training_speed.py --peers= "${race[@]}"
check "A run of adacal" 100 '^(Accuracy|ECE) ' \
  "$python" -m adacal_jax.main --method=adacal --notensorboard --noreport --workdir="$scratch/run" "${run[@]}"
echo "$table"
exit "$status"
