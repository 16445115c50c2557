#!/usr/bin/env bash
# Load a checkpoint under Slurm. From the root of a clone that all nodes see:
#   sbatch --nodes 4 --gpus-per-node 8 launch/slurm.sbatch CKPT --tp 8 --ep 32
#SBATCH --job-name shardload
#SBATCH --ntasks-per-node 1
#SBATCH --exclusive
set -euo pipefail
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export FIRST="$first_node:${PORT:-29500}" RANKS_PER_NODE="${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}"
# SLURM_NODEID differs by node, so it is expanded there.
exec srun --kill-on-bad-exit bash -c \
  'exec launch/nodes.sh "$SLURM_JOB_NUM_NODES" "$SLURM_NODEID" "$FIRST" "$RANKS_PER_NODE" "$@"' bash "$@"
