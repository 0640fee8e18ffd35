#!/bin/bash
# One run on Slurm that saves before the time limit or a pre-emption, and goes on when it is requeued:
#   sbatch scripts/train.sbatch RUN_DIR [overrides]
# Submit it with meshlaunch's environment active. sbatch's own flags replace the lines below.
#SBATCH --job-name=meshlaunch
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

run_dir=${1:?usage: sbatch train.sbatch RUN_DIR [overrides]}
shift
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# Slurm sends USR1 five minutes before the limit. A pre-emption sends TERM to the ranks too,
# and Slurm requeues the job by itself; this script only has to outlive their save.
warned=false
trap 'warned=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
trap : TERM

srun --kill-on-bad-exit=0 python -m torch.distributed.run \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${NPROC_PER_NODE:-auto}" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:$((20000 + SLURM_JOB_ID % 10000))" \
    --shutdown-timeout 280 \
    -m launcher "run.dir=$run_dir" "$@" &
step=$!

# A trap ends `wait` early, so wait until the step is really gone.
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?

if $warned && ! grep -qs '"status": "completed"' "$run_dir/result.json"; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
