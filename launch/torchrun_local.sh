#!/bin/bash
# Trains on every GPU of this machine. If a worker dies, all restart from the last checkpoint.
#   launch/torchrun_local.sh [CONFIG] [KEY=VALUE]...
# NPROC sets the number of ranks, and MAX_RESTARTS the number of restarts.
set -euo pipefail

exec torchrun \
    --standalone \
    --nproc-per-node "${NPROC:-auto}" \
    --max-restarts "${MAX_RESTARTS:-3}" \
    --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGUSR1,SIGUSR2 \
    -m cltoolkit train "$@"
