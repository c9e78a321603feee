#!/bin/sh
# One bot as a Slurm job. Its arguments are the file with its token, and then options for the bot.
#SBATCH --nodes=1
#SBATCH --mem-per-cpu=2G
#SBATCH --time=12:00:00
#SBATCH --no-requeue
# An hour before the end it takes no more work. Slurm's own SIGTERM then requeues what is left.
#SBATCH --signal=B:TERM@3600
set -eu
SLOTWISE_TOKEN=$(cat "$1")
export SLOTWISE_TOKEN
shift
exec slotwise bot --name "slurm-$SLURM_JOB_ID" --slots "$SLURM_CPUS_PER_TASK" \
    --resource "mem=$((SLURM_MEM_PER_CPU * SLURM_CPUS_PER_TASK))M" \
    --work-dir "${TMPDIR:-/tmp}/slotwise-bot-$SLURM_JOB_ID" "$@"
