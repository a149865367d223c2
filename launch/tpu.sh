#!/usr/bin/env bash
# From your own machine: installs this checkout's last commit on every host of a TPU VM or pod, and trains.
#   launch/tpu.sh NAME ZONE --dataset=cifar100 --method=auto
# The run is detached and logs to a file, so it outlives this command. The same command follows the log again, or
# resumes a run that has stopped. At the end the run folders, less their checkpoints, are copied to adacal_runs/NAME.
set -euo pipefail
if [ $# -lt 2 ]; then echo "Usage: $0 NAME ZONE [flags of adacal_jax.main]" >&2; exit 2; fi
name="$1" zone="--zone=$2"
shift 2

scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
git -C "$(dirname "$0")/.." archive --output="$scratch/adacal_jax.tar" HEAD
gcloud compute tpus tpu-vm scp "$scratch/adacal_jax.tar" "$name:adacal_jax.tar" "$zone" --worker=all

# shellcheck disable=SC2016  # "$@" is the remote shell's.
script='mkdir -p adacal_jax; cd adacal_jax; tar -xOf ../adacal_jax.tar launch/tpu_host.sh | bash -s -- "$@"'
command="$(printf '%q ' env PYTHON="${TPU_PYTHON:-python3}" bash -c "$script" adacal_jax \
  --distributed --precision=bfloat16 --compile_cache=compile_cache "$@")"
gcloud compute tpus tpu-vm ssh "$name" "$zone" --worker=all --command="$command"

# Any host may be the one that has the run, so each is asked.
hosts="$(gcloud compute tpus tpu-vm describe "$name" "$zone" --format='value(networkEndpoints.len())')"
status=0
for ((worker = 0; worker < hosts; worker++)); do
  gcloud compute tpus tpu-vm scp "$name:adacal_jax/results.tar" "$scratch/$worker.tar" "$zone" --worker="$worker"
  mkdir -p "adacal_runs/$name/worker$worker"
  tar -xf "$scratch/$worker.tar" -C "adacal_runs/$name/worker$worker"
  [ "$(cat "adacal_runs/$name/worker$worker/train.status")" = 0 ] || status=1
done
echo "The results and logs are in adacal_runs/$name."
exit "$status"
