PYTHON ?= python3
VENV ?= .venv
CONFIG ?= configs/smollm2-grpo.yaml
BIN := $(VENV)/bin

.PHONY: setup demo test test-oracles test-large lint bench

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/jaxrefit run "$(CONFIG)"

test: setup
	$(BIN)/pytest --numprocesses 2

test-oracles: setup
	$(BIN)/pip install --quiet --editable '.[dev,oracles]'
	$(BIN)/pytest -m oracle

test-large: setup
	$(BIN)/pytest -m large

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m benchmarks.refit $(ARGS)
