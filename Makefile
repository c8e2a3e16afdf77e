PYTHON ?= python3
BIN := .venv/bin
IS_LINUX := $(filter Linux,$(shell uname -s))
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal --durations 15

.PHONY: demo test test-all test-arm test-cuda gpu lint speech c-compiler node-clients

demo: .venv/.core
	$(BIN)/python examples/demo.py

test: lint speech c-compiler node-clients
	$(PYTEST) -m "not cross_compile and not slow_cuda" $(if $(IS_LINUX),--require-gpu)
	$(BIN)/python tests/check_install.py wheel

# Also compiles the kernels for other machines, and installs from git with the audio extra, which is a large download.
test-all: test
	$(PYTEST) -m cross_compile
	$(BIN)/python tests/check_install.py git

# Under emulation, unless this is an Arm machine. See docs/development/README.md.
ARM_JOBS ?= 2
test-arm: .venv/.dev $(if $(filter aarch64 arm64,$(shell uname -m)),,.arm/.ready)
	$(BIN)/pytest --numprocesses $(ARM_JOBS) -rP tests/arm/check.py

.arm/.ready: .venv/.dev tests/arm/setup.sh
	tests/arm/setup.sh .arm $(BIN)/python
	touch $@

# On the emulator, even where there is a GPU. See docs/development/gpu.md.
# The digests and the kernels' own tests run with the search for data races, which is too slow for the rest.
CUDA_JOBS ?= 2
CUDA_PYTEST := $(BIN)/pytest --numprocesses $(CUDA_JOBS) --dist worksteal --durations 5 -m "gpu or slow_cuda" --require-gpu
RACE_TESTS := $(patsubst %,tests/backends/cuda/test_%.py,digests attention benchmark layers products sampler)
test-cuda: export SAMETOKEN_EMULATE = 1
test-cuda: .venv/.dev speech c-compiler
	$(BIN)/python -m tests.support.precompile
	SAMETOKEN_FIND_RACES=1 $(CUDA_PYTEST) -p tests.backends.cuda.every_kernel $(RACE_TESTS)
	$(CUDA_PYTEST) $(RACE_TESTS:%=--ignore %)

# On hardware. It needs no network if a Python already has the packages: make gpu GPU_PYTHON=python3
GPU_PYTHON ?= .venv-gpu/bin/python
GPU_JOBS ?= 8
gpu: export SAMETOKEN_EMULATE = 0
gpu: export HF_HUB_OFFLINE = 1
gpu: export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu: $(if $(filter .venv-gpu/%,$(GPU_PYTHON)),.venv-gpu/.ready)
	$(GPU_PYTHON) -m benchmarks.gpu --find
	$(GPU_PYTHON) -m tests.support.precompile
	$(GPU_PYTHON) -m pytest --numprocesses $(GPU_JOBS) --dist worksteal --durations 5 -m gpu --require-gpu \
		--ignore tests/backends/cuda/test_models.py tests/backends/cuda tests/test_invariance.py
	$(GPU_PYTHON) -m benchmarks.gpu

# Apart from .venv, whose pinned torch may be a CPU build.
.venv-gpu/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/pip install --quiet --editable '.[cuda,hf]' pytest pytest-xdist
	touch $@

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests speak their own audio.
speech:
	command -v espeak-ng || { apt-get update --quiet && apt-get install --quiet --yes espeak-ng; } || \
		{ echo "The tests need espeak-ng. Install it with your package manager."; exit 1; }

# The emulator's stand-in for NVIDIA's driver is a small C library. It runs only on Linux.
c-compiler:
ifneq ($(IS_LINUX),)
	command -v cc || { apt-get update --quiet && apt-get install --quiet --yes gcc libc6-dev; } || \
		{ echo "The tests need a C compiler. Install gcc with your package manager."; exit 1; }
endif

# Codex and the AI SDK, which tests/clients runs against the server.
node-clients: tests/clients/node_modules/.package-lock.json

tests/clients/node_modules/.package-lock.json: tests/clients/package-lock.json
	command -v npm || { apt-get update --quiet && apt-get install --quiet --yes nodejs npm; } || \
		{ echo "The tests need Node.js and npm. Install them with your package manager."; exit 1; }
	cd tests/clients && npm ci --loglevel error

.venv/.core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: .venv/.core
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
