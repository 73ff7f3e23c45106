PYTHON ?= python3
VENV ?= .venv
CONFIG ?= configs/smollm2-grpo.yaml
WEED ?= weed
BIN := $(VENV)/bin

.PHONY: setup demo test test-oracles test-large test-long test-seaweedfs lint bench bench-shares bench-soak

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/jaxrefit run "$(CONFIG)"

test: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-oracles: setup
	$(BIN)/pip install --quiet --editable '.[dev,oracles]'
	$(BIN)/pytest -m oracle

test-large: setup
	$(BIN)/pytest -m large

test-long: setup
	$(BIN)/pytest -m large -s tests/sync

test-seaweedfs: setup
	WEED="$(WEED)" $(BIN)/pytest tests/sync/test_s3.py tests/sync/test_processes.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m benchmarks.refit $(ARGS)

bench-shares: setup
	$(BIN)/python -m benchmarks.shares $(ARGS)

bench-soak: setup
	$(BIN)/python -m benchmarks.soak $(ARGS)
