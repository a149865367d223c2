#!/usr/bin/env bash
# A sweep as a job array of any size, over a shared folder. Submit from the checkout, once .venv has jax[cuda12]:
#   sbatch --array=0-7 --gpus=1 launch/slurm_sweep.sbatch --flagfile=launch/thesis.flags
# Each task takes whichever runs are free. A pre-empted task is queued again, and resumes.
#SBATCH --job-name=adacal-sweep
#SBATCH --cpus-per-task=4
#SBATCH --mem-per-cpu=4G
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
export JAX_PLATFORMS="${JAX_PLATFORMS:-cuda,cpu}"  # Without a working GPU the job fails, and does not crawl on the CPU.
exec "${ADACAL_VENV:-.venv}/bin/python" -m adacal_jax.sweep "$@"
