#!/bin/bash
# Start a long job only if its nodes pass the check.
#
#   sbatch --nodes=8 gate.sbatch train.py [ARGUMENTS]

#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
# Remove one # where your site wants GPUs asked for by number:
##SBATCH --gpus-per-node=8

: "${1:?name the training script: sbatch gate.sbatch train.py}"

container=()
# In a container, which needs preflight installed beside its torch:
# container=(--container-image=IMAGE --container-mounts="$PWD:$PWD" --container-workdir="$PWD") # pyxis
# container=(apptainer exec --nv IMAGE.sif) # Apptainer

# preflight tests this very torchrun line, and then becomes it.
srun --kill-on-bad-exit=1 "${container[@]}" preflight -- torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$(hostname):$((20000 + SLURM_JOB_ID % 10000))" \
    "$@"
