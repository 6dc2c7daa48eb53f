#!/bin/bash
# Run a jettag command until it is done:  sbatch [OPTION...] job.sbatch COMMAND [ARGUMENT...]
# It asks for no resources, so that none can conflict with those given to sbatch.
#SBATCH --requeue
#SBATCH --open-mode=append

if [[ $SLURM_CPUS_PER_TASK ]]; then export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK; fi
# srun refuses a second of these, inherited from the allocation that ran sbatch. It needs none.
unset SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU SLURM_MEM_PER_NODE

# Training ranks exit together, so one that outlives the others is stuck. --wait=0 waits for all.
if [[ $1 == train ]]; then wait_seconds=120; else wait_seconds=0; fi
srun --wait=$wait_seconds "${JETTAG_PYTHON:-python}" -m jettag "$@"
status=$?

restarts=${SLURM_RESTART_COUNT:-0}
case $status in
  75) requeue=1 ;;                                    # a run was stopped and saved
  $((128 + $(kill -l USR1)))) requeue=$((restarts < 20)) ;;  # the time limit, possibly always within the same file
  137 | 143) requeue=$((restarts < 3)) ;;             # killed, possibly always for exceeding its memory
  *) requeue=0 ;;
esac
if ((requeue)); then scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"; fi
exit $status
