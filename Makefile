# Every target sets up what it needs, from Python 3.11 or later. Nothing is installed outside
# .venv and .tools, except that PostgreSQL is fetched into the user's cache if the machine has none.

NEW_ENOUGH = import sys; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$python -c '$(NEW_ENOUGH)' 2>/dev/null && echo $$python && break; done)
# More than two cores can keep busy, because many tests wait out a lease or a timeout.
TEST_WORKERS ?= 4
INTEROP_WORKERS ?= 3
CONDA_TOOLS = grpcurl docker-compose kubernetes-client kubernetes-server etcd minio-server
WORKFLOW_TOOLS = snakemake snakemake-executor-plugin-lsf snakemake-executor-plugin-slurm \
	dask-jobqueue parsl psij-python toil submitit
PYTHONS = 3.11 3.12 3.13 3.14

export PATH := $(CURDIR)/.venv/bin:$(PATH):$(CURDIR)/.tools/bin
# The tests start thousands of processes, and each would otherwise compile the source anew.
unexport PYTHONDONTWRITEBYTECODE
INSTALL = .venv/bin/python -m pip install --quiet --constraint constraints.txt
# A file's tests share a process, and so its farms. tests/conftest.py puts the long files first.
PYTEST = .venv/bin/pytest --dist loadfile --no-loadscope-reorder

.PHONY: hello test interop deploy-test lint protos tools pythons mpis workflow-tools bench constraints

hello: .venv/.installed
	.venv/bin/slotwise run -- echo hello

test: .venv/.installed-dev
	$(PYTEST) --numprocesses $(TEST_WORKERS) $(ARGS)

# The tests that need other people's heavy programs, or other Pythons.
interop: .venv/.installed-dev tools pythons mpis workflow-tools .tools/apptainer/.complete
	$(PYTEST) --numprocesses $(INTEROP_WORKERS) tests/interop $(ARGS)

# Runs the image, the compose file, the bot's pod and the systemd unit. See docs/deploying.md.
deploy-test: .venv/.installed-dev tools
	.venv/bin/pytest --timeout 3600 tests/deployments $(ARGS)

lint: .venv/.installed-dev
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports
	protos/lint.sh

protos: .venv/.installed-dev
	protos/generate.sh

bench: .venv/.installed-bench
	.venv/bin/python -m benchmarks $(ARGS)

# Other people's programs, which the tests use as clients and validators.
CONDA_STAMP := .tools/conda/.has-$(firstword $(shell echo '$(CONDA_TOOLS)' | cksum))
tools: $(CONDA_STAMP) .tools/buildgrid/.installed

pythons: $(PYTHONS:%=.tools/python-%/.complete)

mpis: .tools/mpich/.complete .tools/openmpi/.complete

workflow-tools: .tools/workflows/.installed

# Moves every pin to the newest release that pyproject.toml allows.
constraints: | .venv/bin/python
	.venv/bin/python -m venv --clear .tools/pins
	.tools/pins/bin/pip install --quiet --editable '.[dev,bench]'
	.tools/pins/bin/pip freeze --exclude-editable > constraints.txt
	rm -r .tools/pins

.venv/bin/python:
	$(or $(PYTHON),$(error Slotwise needs Python 3.11 or later; name one with PYTHON=...)) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | .venv/bin/python
	$(INSTALL) --editable .
	touch $@

.venv/.installed-%: pyproject.toml constraints.txt | .venv/bin/python
	$(INSTALL) --editable '.[$*]'
	touch $@ .venv/.installed

# The stamp's name changes with the list, so that a longer list is fetched anew.
$(CONDA_STAMP): | .venv/.installed-dev
	rm -rf .tools/conda
	.venv/bin/python -m slotwise.local.conda .tools/conda $(CONDA_TOOLS)
	ln -sfn conda/bin .tools/bin
	touch $@

.tools/apptainer/.complete: | .venv/.installed-dev
	.venv/bin/python -m slotwise.local.conda $(@D) apptainer=1.4

.tools/python-%/.complete: | .venv/.installed-dev
	.venv/bin/python -m slotwise.local.conda $(@D) python=$*

.tools/mpich/.complete .tools/openmpi/.complete: | .venv/.installed-dev
	.venv/bin/python -m slotwise.local.conda $(@D) $(notdir $(@D))

# Only its generated stubs are used, and they have to stay apart from ours.
.tools/buildgrid/.installed: | .venv/bin/python
	.venv/bin/python -m venv .tools/buildgrid
	.tools/buildgrid/bin/pip install --quiet --no-compile buildgrid==0.4.4
	touch $@

# They run on the oldest Python that is supported, whichever one .venv has, so one set of pins fits.
.tools/workflows/.installed: tests/interop/workflows/constraints.txt | .tools/python-3.11/.complete
	.tools/python-3.11/bin/python -m venv --clear --without-pip $(@D)
	.venv/bin/python -m pip --python $(@D)/bin/python install --quiet --no-compile \
		--constraint $< $(WORKFLOW_TOOLS)
	touch $@
