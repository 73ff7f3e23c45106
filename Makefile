PYTHON ?= python3
VENV ?= .venv
PYTHON311 ?= python3.11
PYTHON312 ?= python3.12
VENV311 ?= .venv311
VENV312 ?= .venv312
CONFIG ?= configs/smollm2-grpo.yaml
WEED ?= weed
BIN := $(VENV)/bin

.PHONY: setup demo test test-pythons test-install test-oracles test-large test-long test-seaweedfs lint notebooks reference bench bench-shares bench-soak

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/jaxrefit run "$(CONFIG)" $(ARGS)

test: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

# Arguments: a version, and the suffix of its two variables.
define require_python
@"$(PYTHON$(2))" -V 2>/dev/null | grep -qF "Python $(1)." || { \
	echo "$(PYTHON$(2)) is missing, or is not Python $(1). Install that, or name it: make $@ PYTHON$(2)=/path/to/python$(1)" >&2; exit 1; }
@test ! -e "$(VENV$(2))" || "$(VENV$(2))/bin/python" -V 2>/dev/null | grep -qF "Python $(1)." || { \
	echo "$(VENV$(2)) is not an environment of Python $(1). Remove it, or set VENV$(2) to another directory." >&2; exit 1; }
endef

# Python 3.11 gets the older JAX, and 3.12 the newest. Both run even if the first fails.
test-pythons:
	$(call require_python,3.11,311)
	$(call require_python,3.12,312)
	@failed=; \
	$(MAKE) test PYTHON="$(PYTHON311)" VENV="$(VENV311)" || failed="$$failed 3.11"; \
	$(MAKE) test PYTHON="$(PYTHON312)" VENV="$(VENV312)" || failed="$$failed 3.12"; \
	test -z "$$failed" || { echo "Failed on Python:$$failed" >&2; exit 1; }

test-install: setup
	$(BIN)/pytest -m install tests/test_packaging.py $(ARGS)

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

reference: setup
	$(BIN)/python -m tools.reference
	$(BIN)/python -m tools.surface

notebooks: setup
	$(BIN)/python notebooks/run.py $(ARGS)

bench: setup
	$(BIN)/python -m benchmarks.refit $(ARGS)

bench-shares: setup
	$(BIN)/python -m benchmarks.shares $(ARGS)

bench-soak: setup
	$(BIN)/python -m benchmarks.soak $(ARGS)
