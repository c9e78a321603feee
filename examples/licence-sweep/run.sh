#!/bin/sh
# Six simulations share two licences. Everything below the PATH line is plain LSF.
set -eu
cd "$(dirname "$0")"
slotwise apply farm.yaml >&2
slotwise lsf-links bin
PATH="$PWD/bin:$PATH"

answer=$(bsub < sweep.lsf)
job=$(echo "$answer" | sed 's/^Job <\([0-9]*\)>.*/\1/')
bjobs "$job"

bsub -K -N -w "done($job)" -oo summary.out "grep -h ^corner corner.$job.*.out"
cat summary.out
