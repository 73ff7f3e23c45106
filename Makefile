PYTHON ?= python3
VENV ?= .venv
PYTHON311 ?= python3.11
PYTHON312 ?= python3.12
VENV311 ?= .venv311
VENV312 ?= .venv312
CONFIG ?= configs/smollm2-grpo.yaml
WEED ?= weed
RELAY_SERVER ?= $(or $(shell command -v valkey-server || command -v redis-server),.cache/valkey/bin/valkey-server)
AZURITE ?= .cache/azurite/node_modules/.bin/azurite-blob
SGLANG_JAX ?=
BIN := $(VENV)/bin

.PHONY: setup demo test test-pythons test-install test-oracles test-gcs test-large test-long test-seaweedfs test-relay test-azure test-lowest test-tunix test-maxtext test-sglang-jax lint notebooks reference bench bench-checkpoint bench-copy bench-tunix bench-fleet bench-shares bench-soak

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
	$(call require_python,3.11,311)
	$(call require_python,3.12,312)
	PYTHON311="$(PYTHON311)" PYTHON312="$(PYTHON312)" $(BIN)/pytest -m install tests/test_packaging.py $(ARGS)

$(VENV)/.oracles: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[dev,oracles]'
	touch $@

test-oracles: $(VENV)/.oracles
	$(BIN)/pytest -m oracle

test-large: setup
	$(BIN)/pytest -m 'large and not relay'

test-gcs: setup
	$(BIN)/pip install --quiet gcp-storage-emulator
	$(BIN)/pytest -m gcs $(ARGS)

test-long: setup
	$(BIN)/pytest -m 'large and not relay' -s tests/sync tests/wire
	$(MAKE) test-relay ARGS="-m 'large and relay' -s"

.cache/valkey/bin/valkey-server:
	@command -v micromamba >/dev/null || { \
		echo "Install valkey-server, redis-server or micromamba, or set RELAY_SERVER." >&2; exit 1; }
	micromamba create --yes --quiet --prefix "$(abspath .cache/valkey)" --channel conda-forge valkey-server

.cache/azurite/node_modules/.bin/azurite-blob:
	npm install --silent --no-audit --no-fund --prefix .cache/azurite azurite@3.37

test-relay: setup $(RELAY_SERVER)
	RELAY_SERVER="$(RELAY_SERVER)" $(BIN)/pytest -m 'relay and not large' tests/store tests/sync $(ARGS)

test-azure: setup $(AZURITE)
	AZURITE="$(AZURITE)" $(BIN)/pytest -m azure tests/store $(ARGS)

test-seaweedfs: setup
	WEED="$(WEED)" $(BIN)/pytest tests/sync/test_s3.py tests/sync/test_processes.py

# Every dependency at the lowest version that pyproject.toml allows.
test-lowest:
	$(call require_python,3.11,311)
	"$(PYTHON311)" -m venv .venv-lowest
	sed -n '/^dependencies/,/^multimodal/p' pyproject.toml | grep -oE '[A-Za-z0-9_-]+>=[0-9.]+' \
		| sed 's/>=/==/' > .venv-lowest/constraints.txt
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/constraints.txt --editable '.[dev]'
	.venv-lowest/bin/pytest --numprocesses 2 --dist worksteal $(ARGS)

# Arguments: an environment, and what pip installs there first. jaxrefit is then installed with
# all of those versions as constraints, so this fails if jaxrefit would change one.
define install_beside
$(call require_python,3.12,312)
"$(PYTHON312)" -m venv $(1)
$(1)/bin/pip install --quiet $(2)
$(1)/bin/pip list --format freeze --exclude jaxrefit > $(1)/constraints.txt
$(1)/bin/pip install --quiet --constraint $(1)/constraints.txt --editable . pytest hypothesis
touch $(1)/.installed
endef

# MaxText's wheel leaves its dependencies to extras that need an accelerator.
MAXTEXT := maxtext==0.2.7 'jax!=0.12.2' aqtp chex datasets drjax einops google-cloud-storage grain \
	jaxtyping jinja2 ml_collections omegaconf pathwaysutils pillow pydantic qwix sentencepiece sympy \
	tensorboardX tiktoken tokamax transformers

.venv-tunix/.installed: pyproject.toml
	$(call install_beside,.venv-tunix,google-tunix==0.1.8)

# Tunix's wheel leaves the gRPC modules of its orchestrator to be generated.
.venv-tunix/.protos: .venv-tunix/.installed
	.venv-tunix/bin/pip install --quiet --constraint .venv-tunix/constraints.txt grpcio-tools
	cd .venv-tunix/lib/python3.12/site-packages && ../../../bin/python -m grpc_tools.protoc -I. \
		--python_out=. --grpc_python_out=. tunix/dist_rl/distributed/runtime/discovery/discovery_service.proto
	touch $@

.venv-maxtext/.installed: pyproject.toml
	$(call install_beside,.venv-maxtext,$(MAXTEXT))

# transformers runs in the main environment, so that torch is installed only once.
ORACLE := ORACLE_PYTHON="$(abspath $(BIN))/python"

test-tunix: .venv-tunix/.protos $(VENV)/.oracles
	$(ORACLE) .venv-tunix/bin/pytest tests/integrations/tunix $(ARGS)

test-maxtext: .venv-maxtext/.installed $(VENV)/.oracles
	$(ORACLE) .venv-maxtext/bin/pytest tests/integrations/maxtext $(ARGS)

test-sglang-jax:
	@test -f "$(SGLANG_JAX)/python/pyproject.toml" || { \
		echo "Name a checkout of sgl-project/sglang-jax: make $@ SGLANG_JAX=/path/to/sglang-jax" >&2; exit 1; }
	$(call install_beside,.venv-sglang-jax,"$(SGLANG_JAX)/python[cpu]")
	.venv-sglang-jax/bin/pytest tests/integrations/sglang_jax $(ARGS)

# What HostSubscriber, the vLLM backend and `jaxrefit follow` need. docs/vllm.md has the same list.
WITHOUT_JAX := ml_dtypes msgspec numba numpy obstore prometheus-client redis rich tqdm xxhash zstandard
VLLM_RIG := tests/integrations/vllm/rig

# PyPI's vLLM is built for CUDA. The rig leaves out its GPU packages, and supplies CPU kernels.
.venv-vllm/.installed: pyproject.toml $(VLLM_RIG)/pyproject.toml $(VLLM_RIG)/requirements.py
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/pip install --quiet --no-deps vllm==0.36.0 --editable . --editable $(VLLM_RIG)
	.venv-vllm/bin/python $(VLLM_RIG)/requirements.py > .venv-vllm/requirements.txt
	.venv-vllm/bin/pip install --quiet --no-warn-conflicts torch==2.13.0 $(WITHOUT_JAX) \
		--requirement .venv-vllm/requirements.txt
	touch $@

.PHONY: test-vllm bench-vllm
test-vllm: setup .venv-vllm/.installed $(RELAY_SERVER)
	RELAY_SERVER="$(RELAY_SERVER)" $(BIN)/pytest $(wildcard tests/integrations/vllm/test_*.py) $(ARGS)

bench-vllm: setup .venv-vllm/.installed
	$(BIN)/python -m benchmarks.vllm $(ARGS)
	$(BIN)/python -m benchmarks.vllm_fp8 $(ARGS)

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

bench-checkpoint: setup
	$(BIN)/pip install --quiet gcp-storage-emulator
	$(BIN)/python -m benchmarks.checkpoint $(ARGS)

bench-copy: setup
	$(BIN)/python -m benchmarks.copying $(ARGS)

bench-tunix: .venv-tunix/.protos
	JAX_PLATFORMS=cpu .venv-tunix/bin/python -m benchmarks.tunix_sync $(ARGS)
	JAX_PLATFORMS=cpu .venv-tunix/bin/python -m benchmarks.tunix_dist_rl

.PHONY: demo-fleet
demo-fleet: .venv-tunix/.installed .venv-vllm/.installed
	JAX_PLATFORMS=cpu .venv-tunix/bin/python -u -m examples.tunix_fleet.demo

bench-fleet: setup $(RELAY_SERVER)
	RELAY_SERVER="$(RELAY_SERVER)" $(BIN)/python -m benchmarks.fleet $(ARGS)

bench-shares: setup
	$(BIN)/python -m benchmarks.shares $(ARGS)

bench-soak: setup
	$(BIN)/python -m benchmarks.soak $(ARGS)

# XLA's CUDA compiler, at the installed JAX's version. It stays out of the main environment, where
# every import of JAX would look for a GPU.
.cache/cuda/.installed: $(VENV)/.installed
	rm -rf .cache/cuda
	version=$$($(BIN)/python -c 'import jax; print(jax.__version__)') && $(BIN)/pip install --quiet \
		--target .cache/cuda jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version nvidia-cuda-nvcc
	touch $@

.PHONY: test-cuda-compile bench-accelerator bench-host-cost
test-cuda-compile: .cache/cuda/.installed
	PYTHONPATH="$(abspath .cache/cuda)" $(BIN)/pytest -m cuda tests/delta/test_cuda_compile.py \
		tests/export/test_quantized_cuda_compile.py $(ARGS)

bench-accelerator: setup
	$(BIN)/python -m benchmarks.accelerator $(ARGS)

bench-host-cost: setup
	$(BIN)/python -m benchmarks.host_cost $(ARGS)
