PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
# Each test process gets one thread, so that the processes do not fight over the cores.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --dist worksteal

.PHONY: unity peers d3rlpy demo test test-long lint benchmark gpu-check gpu-wheels

demo: .venv/demo-installed
	@out=runs/demo-$$(date +%Y%m%d-%H%M%S) && \
	$(BIN)/reverie train dyna Pendulum-v1 --steps 2000 --out $$out && \
	$(BIN)/reverie eval $$out --episodes 100 --video $$out/pendulum.gif && \
	echo "The learning curve is $$out/curve.png"

test: lint .venv-unity/installed
	$(PYTEST) -m "not long"

test-long: .venv/dev-installed
	$(PYTEST) -m long $(ARGS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --strict

benchmark: .venv/dev-installed
	$(BIN)/python -m benchmarks $(ARGS)

# It needs no network, and leaves the host's packages alone: those in WHEELS go to a temporary folder.
GPU_PYTHON = $(or $(wildcard $(BIN)/python),$(PYTHON))
gpu-check:
	site=$$(mktemp -d) && trap 'rm -r "$$site"' EXIT && \
	$(if $(WHEELS),$(GPU_PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --target "$$site" "$(WHEELS)"/*.whl &&) \
	PYTHONPATH="$(CURDIR)/src:$$site:$$PYTHONPATH" $(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

# What a usual GPU host with PyTorch, Numba and pytest still lacks.
HOST_PYTHON ?= 3.12
gpu-wheels:
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --constraint constraints.txt \
		--python-version $(HOST_PYTHON) --platform manylinux_2_28_x86_64 --dest "$(or $(WHEELS),.wheels)" \
		gymnasium farama-notifications ale-py tomli-w platformdirs

unity: .venv-unity/installed
	@echo "The relay is .venv-unity/bin/reverie-unity"

# mlagents-envs needs an old protobuf, so it cannot share .venv.
.venv-unity/installed: engines/unity/pyproject.toml
	$(PYTHON) -m venv .venv-unity
	.venv-unity/bin/python -m pip install --quiet --editable engines/unity
	touch $@

# SBX and RLtools, for the throughput benchmark. RLtools also needs a C++ compiler and libopenblas-dev.
peers: .venv-peers/installed

# For the offline benchmark. It pins an older Gymnasium, so it comes without its pins, and shares our packages.
d3rlpy: .venv/dev-installed
	$(BIN)/python -m pip install --quiet --no-deps --target .venv-d3rlpy d3rlpy==2.8.1 gym==0.26.2 gym-notices \
		colorama dataclasses-json marshmallow structlog typing-inspect

.venv-peers/installed: benchmarks/peers.txt constraints.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --constraint constraints.txt --requirement $<
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[video]'
	touch $@

.venv/dev-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch $@
