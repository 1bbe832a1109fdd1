#!/bin/bash
# A gate that requeues the job without its bad nodes. Needs no privileges and no shared report folder.
#
#   sbatch --nodes=8 self-heal.sbatch train.py [ARGUMENTS]

#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
# Remove one # where your site wants GPUs asked for by number:
##SBATCH --gpus-per-node=8

: "${1:?name the training script: sbatch self-heal.sbatch train.py}"
: "${MAX_REQUEUES:=3}" # Slurm's count includes restarts after preemption

container=() # gate.sbatch has the words for pyxis and Apptainer
torchrun=(torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}"
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$(hostname):$((20000 + SLURM_JOB_ID % 10000))")

give_up() { echo "self-heal: giving up: $1"; exit 3; }
among() { grep -xFf <(scontrol show hostnames "$1") "${@:2}"; }

requeue_without() {
    local job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID} earlier required bad left
    ((${SLURM_RESTART_COUNT:-0} < MAX_REQUEUES)) || give_up "the job has used its $MAX_REQUEUES requeues"
    earlier=$(squeue -h -j "$job" -o %x) || give_up "squeue failed"
    required=$(squeue -h -j "$job" -o %n)
    bad=${earlier:+$earlier,}$1 # an update replaces the list

    # In these two cases Slurm would accept the change and leave the job pending for ever.
    [[ $required ]] && scontrol show hostnames "$required" | among "$bad" -q && give_up "--nodelist asks for a bad node"
    left=$(sinfo -h -N -p "$(squeue -h -j "$job" -o %P)" -o %N | sort -u | among "$bad" -vc)
    ((left >= SLURM_JOB_NUM_NODES)) || give_up "too few nodes are left without $bad"

    echo "self-heal: requeueing without $bad"
    trap '' TERM                 # the requeue signals this very script
    scontrol requeuehold "$job" || give_up "Slurm does not requeue this job"
    scontrol update JobId="$job" ExcNodeList="$bad" && scontrol release "$job"
    exit 3
}

# The check is a step of its own, so nothing that the training script prints or returns is taken for a verdict.
# It goes on when a node's task dies, so that the others can name that node.
verdict=$(mktemp) || exit
srun --kill-on-bad-exit=0 --wait=0 "${container[@]}" preflight -- "${torchrun[@]}" | tee "$verdict"
status=${PIPESTATUS[0]}
bad_nodes=$(sed -n 's/^[ 0-9:]*preflight: exclude=\([^ ]*\) reason=.*/\1/p' "$verdict" | head -n 1)
rm "$verdict"

# preflight prints that line exactly when it exits 3. srun's own status may be that of a task that died.
if ((status != 0)); then
    [[ $bad_nodes ]] && requeue_without "$bad_nodes"
    echo "self-heal: stopping, since the check names no node to leave out"
    exit "$status"
fi

srun --kill-on-bad-exit=1 "${container[@]}" "${torchrun[@]}" "$@"
