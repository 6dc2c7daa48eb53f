#!/bin/bash
# Evaluate on one GPU:  sbatch eval.sbatch MODEL FILE... [--json PATH] [--report DIR]
#SBATCH --gres=gpu:1
#SBATCH --job-name=jettag-eval
#SBATCH --cpus-per-task=4
#SBATCH --time=01:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
# Give sbatch --mem or --mem-per-cpu (4G is enough). It refuses both together, so neither is set here.

export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
# srun refuses a second of these, inherited from the allocation that ran sbatch. It needs none.
unset SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU SLURM_MEM_PER_NODE

srun "${JETTAG_PYTHON:-python}" -m jettag eval "$@"
status=$?

# The warning before the time limit ended it. Evaluation starts afresh, so only one more try makes sense.
if ((status == 128 + $(kill -l USR1) && ${SLURM_RESTART_COUNT:-0} == 0)); then scontrol requeue "$SLURM_JOB_ID"; fi
exit $status
