#!/usr/bin/env bash
# Validates the twin on several nodes under torchrun. Arguments go to `memtwin validate`; docs/nightly.md has more.
#
#   sbatch examples/validate.sbatch                  every case
#   sbatch --array=1-4 examples/validate.sbatch      the same in four shards, which merge into one run
#
#SBATCH --job-name=memtwin
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=02:00:00
#SBATCH --requeue
set -euo pipefail

# On a file system that all nodes share, so that a requeued job resumes wherever it lands.
reports=${REPORTS:-$SLURM_SUBMIT_DIR/reports}
leader=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# The last case starts well before --time above ends the job. The others are listed as not run.
budget=${BUDGET:-6000}

shard=()
if [[ -n ${SLURM_ARRAY_JOB_ID:-} ]]; then
    shard=(--shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_MAX" --run "slurm-$SLURM_ARRAY_JOB_ID")
fi

srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$leader:29500" \
    -m -- memtwin validate --probe cuda --with-recorded --budget "$budget" --out "$reports" "${shard[@]}" "$@"
