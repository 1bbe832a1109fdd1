#!/bin/bash
# A quick check of one node, for HealthCheckProgram or Epilog. It only keeps a log until you set DRAIN=yes.
#
#   HealthCheckProgram=/etc/slurm/health-check.sh
#   HealthCheckInterval=3600
#   HealthCheckNodeState=IDLE

# Slurm passes no environment of yours, so edit these here.
PREFLIGHT=/opt/preflight/bin/preflight
LOGS=/var/log/preflight
DRAIN=no
# Faults of the node itself. A busy GPU or a broken Python environment is no reason to drain.
DRAIN_ON='no_gpu|gpu_hardware|fabric_manager|driver_mismatch|cuda_error|p2p_broken|ib_fault|wrong_result'

export PATH=/usr/local/bin:/usr/bin:/bin
node=${SLURMD_NODENAME:-$(hostname -s)}
mkdir -p "$LOGS/$node"

# env -i hides the job that has just ended, all but its GPUs. Slurm kills a health check after 60 s.
output=$(timeout --kill-after=5 50 env -i PATH="$PATH" SLURMD_NODENAME="$node" \
    ${CUDA_VISIBLE_DEVICES:+"CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES"} \
    "$PREFLIGHT" --skip ddp,fsdp2 --timeout 30 --diagnose 0 --out "$LOGS/$node" 2>&1)
status=$?
echo "$(date -Is) status $status: $(grep -E '^(PASS|INTERRUPTED|preflight:) ' <<<"$output")" >>"$LOGS/$node.log"

reason=$(sed -En "s/^preflight: exit 1, (($DRAIN_ON): .*)/\1/p" <<<"$output")
[[ $DRAIN == yes && $reason ]] || exit 0
# An epilog must not call Slurm. It has the node drained by failing.
[[ $SLURM_SCRIPT_CONTEXT == epilog_slurmd ]] && exit 1
scontrol update NodeName="$node" State=DRAIN Reason="preflight: $reason"
