#!/usr/bin/env bash
# From your own machine: installs this checkout's last commit on every host of a TPU VM or pod, and trains.
#   launch/tpu.sh NAME ZONE --dataset=cifar100 --method=auto
# The run folder is written on the first host. The same command resumes the run.
set -euo pipefail
if [ $# -lt 2 ]; then echo "Usage: $0 NAME ZONE [flags of adacal_jax.main]" >&2; exit 2; fi
name="$1" where=(--zone="$2" --worker=all)
shift 2

scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
git -C "$(dirname "$0")/.." archive --output="$scratch/adacal_jax.tar" HEAD
gcloud compute tpus tpu-vm scp "$scratch/adacal_jax.tar" "$name:adacal_jax.tar" "${where[@]}"

# shellcheck disable=SC2016  # $python is the remote shell's.
script='set -e; mkdir -p adacal_jax; cd adacal_jax; tar -xf ../adacal_jax.tar
source launch/environment.sh; environment "" "jax[tpu]"; exec "$python" -m adacal_jax.main "$@"'
command="$(printf '%q ' env PYTHON="${TPU_PYTHON:-python3}" bash -c "$script" adacal_jax \
  --distributed --precision=bfloat16 --compile_cache=compile_cache "$@")"
gcloud compute tpus tpu-vm ssh "$name" "${where[@]}" --command="$command"
