PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PEERS := .venv-peers
APART := .venv-peers-apart
NEWER := .venv-3.13
OLDEST := .venv-oldest-ray
DEEPSPEED := .venv-deepspeed
TITAN := .venv-torchtitan
SITE_PACKAGES := -c 'import site; print(site.getsitepackages()[0])'
# Lets the environment that is being made import whatever it lacks from .venv.
FIND_THE_REST = echo "import site; site.addsitedir('$$($(BIN)/python $(SITE_PACKAGES))')" > "$$($(@D)/bin/python $(SITE_PACKAGES))/project.pth"
# Each process takes a long run of neighbouring tests, so it builds a module's fixtures once. Only at the end does an
# idle process take over some of the other's tests.
WITHOUT_RAY := --numprocesses 2 --dist worksteal --ignore tests/cluster --ignore tests/drills --ignore tests/titan

# The tests start hundreds of processes, and each would otherwise compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo quick test test-local test-cluster test-order test-oldest-ray test-torchtitan drills lint bench
# The tests on Ray wait for real processes, so nothing else may take their cores, even under `make -j`.
.NOTPARALLEL:

install: $(INSTALLED)

# Torch goes first, so that nothing else pulls in another build of it.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	rm -rf runs/demo
	$(BIN)/python jobs/demo_data.py runs/demo
	RAY_DISABLE_WORKER_LOG_PREFIX=1 $(BIN)/python jobs/train.py runs/demo/train.yaml --storage runs/demo --name run

quick: lint
	HYPOTHESIS_PROFILE=quick $(BIN)/pytest --quiet $(WITHOUT_RAY) -m 'not model and not slow'

test: test-local test-cluster

test-local: $(INSTALLED)
	$(BIN)/pytest $(WITHOUT_RAY)

test-cluster: $(INSTALLED)
	$(BIN)/pytest tests/cluster

# The order must not depend on Python's version. These tests need no torch, which keeps the second environment small.
test-order: $(NEWER)/.installed
	$(NEWER)/bin/pytest tests/order tests/plan/test_permutation.py -k 'not each_constant'

# The variable is for pyenv, which otherwise offers only its default version.
$(NEWER)/.installed: constraints.txt
	PYENV_VERSION=3.13 python3.13 -m venv $(NEWER)
	$(NEWER)/bin/pip install --quiet --constraint constraints.txt \
		backports.zstd fastokens filelock hypothesis numba numpy pyarrow pydantic pylance pytest pyyaml rich tenacity tokenizers
	touch $@

test-oldest-ray: $(OLDEST)/.installed
	$(OLDEST)/bin/python -m pytest tests/cluster tests/drills/test_scale.py

# This environment holds only the oldest Ray that the package declares, and finds all other packages in .venv. Before you
# change the version, read its start-up code and confirm that `private_start` still keeps it on this machine.
$(OLDEST)/.installed: $(INSTALLED)
	$(BIN)/python -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet --no-deps ray==2.56.0
	$(FIND_THE_REST)
	touch $@

test-torchtitan: $(TITAN)/.installed
	$(TITAN)/bin/python -m pytest tests/titan

# torchtitan needs an older pyarrow than .venv has. This environment finds torch and all other packages there.
$(TITAN)/.installed: $(INSTALLED) tests/titan/requirements.txt
	$(BIN)/python -m venv $(TITAN)
	$(TITAN)/bin/pip install --quiet --no-deps --requirement tests/titan/requirements.txt
	$(FIND_THE_REST)
	touch $@

drills: $(INSTALLED) $(DEEPSPEED)/.installed
	$(BIN)/pytest tests/drills

# accelerate imports DeepSpeed wherever it finds it, which takes seconds, so only one drill has this folder on its path.
$(DEEPSPEED)/.installed: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps --no-build-isolation --upgrade --target $(DEEPSPEED) \
		deepspeed einops hjson ninja py-cpuinfo
	touch $@

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The corpus is checked before the peers are installed, which takes minutes. OPTIONS=--help lists the options.
bench:
	@test -d "$(CORPUS)" || { echo "Name a folder of Parquet text: make bench CORPUS=folder" >&2; exit 2; }
	@$(MAKE) --no-print-directory --silent $(PEERS)/.installed $(APART)/.installed
	$(PEERS)/bin/python -m benchmarks "$(CORPUS)" $(OPTIONS)

$(PEERS)/.installed: pyproject.toml constraints.txt benchmarks/peers.txt
	@echo "Installing the peers into $(PEERS)"
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --constraint constraints.txt torch
	$(PEERS)/bin/pip install --quiet --constraint constraints.txt --editable . \
		accelerate boto3 datasets matplotlib polars psutil pylance pytest
	$(PEERS)/bin/pip install --quiet --no-deps --requirement benchmarks/peers.txt
	touch $@

$(APART)/.installed: benchmarks/peers-apart.txt
	$(PYTHON) -m venv $(APART)
	$(APART)/bin/pip install --quiet --no-deps --requirement benchmarks/peers-apart.txt
	touch $@
