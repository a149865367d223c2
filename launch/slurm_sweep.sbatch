#!/usr/bin/env bash
# A sweep as a job array of any size, over a shared folder. Submit from the checkout, once .venv exists:
#   sbatch --array=0-7 --gpus=1 launch/slurm_sweep.sbatch --flagfile=launch/thesis.flags
# Each task takes whichever runs are free. A pre-empted task is queued again, and resumes.
#SBATCH --job-name=adacal-sweep
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
exec "${ADACAL_VENV:-.venv}/bin/python" -m adacal_jax.sweep "$@"
