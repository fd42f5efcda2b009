#!/bin/bash
# A plain job script, for those who would rather not use `cltoolkit submit`:
#   sbatch [OPTION]... slurm/train.sbatch [CONFIG] [KEY=VALUE]...
# It saves and requeues on a time limit, a preemption or a stall, up to MAX_RESTARTS times.
#SBATCH --job-name=cltoolkit
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=8:00:00
#SBATCH --signal=USR2@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# module load cuda

run_rank() {
    local status id=$SLURM_JOB_ID job signalled
    # Most sites signal only the task, which is this shell. So it passes signals on, which it can
    # do only while it is in `wait`.
    trap 'signalled=yes; kill -TERM $! 2>/dev/null' TERM
    trap 'signalled=yes; kill -USR1 $! 2>/dev/null' USR1
    trap 'signalled=yes; kill -USR2 $! 2>/dev/null' USR2
    python -m cltoolkit train "$@" &
    while signalled=; wait $!; status=$?; [ -n "$signalled" ]; do :; done
    case $status in
        75) ;;  # a stall
        138 | 140 | 143) [ "$SLURM_PROCID" = 0 ] || return 0 ;;  # USR1, USR2 or TERM: rank 0 decides
        *) return $status ;;
    esac
    [ -z "${SLURM_ARRAY_TASK_ID:-}" ] || id=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
    job=$(scontrol show job "$id")
    # Otherwise SLURM has requeued or cancelled it, and a requeue would revive a cancelled job.
    [[ $job == *JobState=RUNNING* ]] || return 0
    # TERM with no preemption is from srun, after another rank has crashed.
    [[ $status != 143 || $job == *PreemptTime=[0-9]* ]] || return $status
    [ "${SLURM_RESTART_COUNT:-0}" -lt "${MAX_RESTARTS:-20}" ] || return $status
    # Also in a GraceTime: from 24.05, SLURM holds a job at the fifth requeue that it is left with.
    scontrol requeue "$id"
}
export -f run_rank

trap : TERM  # if this script ended before the ranks had saved, SLURM would kill srun

# From SLURM 22.05, srun may not inherit --cpus-per-task.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 --wait=0 --export=ALL \
    bash -c 'run_rank "$@"' rank "$@"
