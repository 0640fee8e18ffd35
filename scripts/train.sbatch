#!/bin/bash
# One run on Slurm that saves before the time limit or a pre-emption, and goes on when it is requeued:
#   sbatch scripts/train.sbatch RUN_DIR [overrides]
# Submit it with meshlaunch's environment active. sbatch's own flags replace the lines below.
#SBATCH --job-name=meshlaunch
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u
# Each rank must see all of the node's GPUs, or NCCL and asynchronous TP cannot use NVLink.
unset SLURM_GPUS_PER_TASK SLURM_GPU_BIND

run_dir=${1:?usage: sbatch train.sbatch RUN_DIR [overrides]}
shift
ranks=${NPROC_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}
cores=$((SLURM_CPUS_ON_NODE / ranks))

# Slurm sends USR1 five minutes before the limit. A pre-emption sends TERM to the ranks too,
# and Slurm requeues the job by itself; this script only has to outlive their save.
warned=false
trap 'warned=true; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
trap : TERM

srun --ntasks=$((ranks * SLURM_JOB_NUM_NODES)) --ntasks-per-node="$ranks" --cpus-per-task="$cores" \
    ${SLURM_GPUS_ON_NODE:+--gpus-per-node=$SLURM_GPUS_ON_NODE} \
    --kill-on-bad-exit=0 python -m launcher "run.dir=$run_dir" "$@" &
step=$!

# A trap ends `wait` early, so wait until the step is really gone.
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?

# 75 is a run that has saved and is not finished; above 128, the signal came before it had started.
if $warned && [ "$status" -ge 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
