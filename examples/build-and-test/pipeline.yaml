defaults:
  reuse: true
  time_limit: 10m

tasks:
  build:
    command: python3 build.py
    inputs: [build.py, src]
    collect: dist
    # A bot that is kept for builds, or else any.
    slices: [{dimensions: role=build}, {}]
  shards:
    command: python3 shard.py 3
    array: 0-2
    inputs: [shard.py, tests]
    input_from: build
    collect: passed.txt
    slices: [{dimensions: role=test}, {}]
  report:
    command: [sh, -c, 'echo "$(cat */passed.txt | wc -l) tests passed"']
    input_from: shards
