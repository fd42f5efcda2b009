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

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
export WORLD_SIZE=$SLURM_NTASKS LOCAL_WORLD_SIZE=$((SLURM_NTASKS / SLURM_JOB_NUM_NODES))

run_rank() {
    trap : TERM USR2  # training gets these too, and saves
    RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID python -m cltoolkit train "$@"
    local status=$? id=$SLURM_JOB_ID job
    case $status in
        75) ;;  # a stall
        140 | 143) [ "$SLURM_PROCID" = 0 ] || return 0 ;;  # USR2 or TERM: rank 0 decides
        *) return $status ;;
    esac
    [ -z "${SLURM_ARRAY_TASK_ID:-}" ] || id=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
    job=$(scontrol show job "$id")
    # Otherwise SLURM has requeued or cancelled it, and a requeue would revive a cancelled job.
    [[ $job == *JobState=RUNNING* ]] || return 0
    # TERM with no preemption is from srun, after another rank has crashed.
    [[ $status != 143 || $job == *PreemptTime=[0-9]* ]] || return $status
    [ "${SLURM_RESTART_COUNT:-0}" -lt "${MAX_RESTARTS:-20}" ] || return $status
    scontrol requeue "$id"
}
export -f run_rank

# From SLURM 22.05, srun may not inherit --cpus-per-task.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 --wait=0 --export=ALL \
    bash -c 'run_rank "$@"' rank "$@"
