#!/bin/bash
# Train with one task per GPU, on one node or several:  sbatch multinode.sbatch CONFIG RUN [key=value ...]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --job-name=jettag
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
# Give sbatch --mem or --mem-per-cpu (4G is enough). It refuses both together, so neither is set here.

export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
# srun refuses a second of these, inherited from the allocation that ran sbatch. It needs none.
unset SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU SLURM_MEM_PER_NODE

# --wait ends the job if a task outlives the others, as one that waits for a dead GPU would.
srun --wait=120 "${JETTAG_PYTHON:-python}" -m jettag train --out "$2" -- "$1" "${@:3}"
status=$?

# 75 means that a signal stopped the run and that it was saved. The requeued job resumes it.
if ((status == 75)); then scontrol requeue "$SLURM_JOB_ID"; fi
exit $status
