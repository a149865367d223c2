#!/usr/bin/env bash
# One run over several nodes, a task for each GPU. Submit from the checkout, once .venv has jax[cuda12]:
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 launch/slurm_train.sbatch --dataset=cifar100
# A pre-empted job is queued again, and resumes.
#SBATCH --job-name=adacal-train
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
exec srun --kill-on-bad-exit "${ADACAL_VENV:-.venv}/bin/python" -m adacal_jax.main --distributed "$@"
