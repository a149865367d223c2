#!/usr/bin/env bash
# One run over several nodes, a task for each GPU. Submit from the checkout, once .venv has jax[cuda12]:
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 launch/slurm_train.sbatch --dataset=cifar100
# A pre-empted job is queued again, and resumes.
#SBATCH --job-name=adacal-train
#SBATCH --cpus-per-task=4
#SBATCH --mem-per-cpu=4G
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
export JAX_PLATFORMS="${JAX_PLATFORMS:-cuda,cpu}"  # Without a working GPU the job fails, and does not crawl on the CPU.
exec srun --kill-on-bad-exit "${ADACAL_VENV:-.venv}/bin/python" -m adacal_jax.main --distributed "$@"
