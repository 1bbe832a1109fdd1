#!/bin/bash
# Check that some nodes can train together, and nothing more.
#
#   sbatch --nodes=4 smoke.sbatch [OPTIONS FOR PREFLIGHT]

#SBATCH --job-name=preflight
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=20
# Remove one # where your site wants GPUs asked for by number:
##SBATCH --gpus-per-node=8

# Each node's task starts a rank for every GPU that it sees.
srun preflight "$@"
