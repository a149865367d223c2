#!/usr/bin/env bash
# What tpu.sh runs on each host, in the folder adacal_jax: starts the run unless it is going, and follows its log.
# It exits 0 even if the run failed, since gcloud would run a failed command again. train.status has the outcome.
set -euo pipefail

train() {
  tar -xf ../adacal_jax.tar
  # shellcheck source=launch/environment.sh
  source launch/environment.sh
  environment "" "jax[tpu]"
  "$python" -m adacal_jax.main "$@"
}

exec 9>train.lock
if flock --nonblock 9; then
  rm -f train.status
  printf '%q ' "$@" >train.flags
  touch train.log
  job="$(declare -f train)"'; (set -e; train "$@"); echo $? >train.status'
  setsid bash -c "$job" train "$@" >>train.log 2>&1 </dev/null &  # It inherits the lock, and holds it to its end.
elif [ "$(cat train.flags)" != "$(printf '%q ' "$@")" ]; then
  echo "Another run is going on this host, and is followed instead: $(cat train.flags)"
fi
exec 9>&-

flock train.lock true &
tail --lines=20 --follow --sleep-interval=0.2 --pid=$! train.log
mkdir -p adacal_runs
tar -cf results.tar --exclude=checkpoints train.log train.status adacal_runs
