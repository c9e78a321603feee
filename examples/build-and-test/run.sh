#!/bin/sh
# Builds a program, tests it in three shards and sums up. A second run reuses every result.
set -eu
cd "$(dirname "$0")"
slotwise run --file pipeline.yaml
