# Every target first sets up .venv, unless it is there. ARGS goes to the command: make demo ARGS="--steps 10"
SHELL := bash
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
TARGET ?= inductor
OLD_LIBRARIES := transformers==5.17.0 diffusers==0.40.0
SYSTEMS ?= manylinux_2_28_x86_64 manylinux_2_28_aarch64 macosx_11_0_arm64 win_amd64
PYTEST := -m pytest -n auto --maxprocesses 4 --dist loadfile
RUN := PATH="$(abspath $(BIN)):$$PATH"

.PHONY: help demo test lint sanitize sanitize-kernels sanitize-native edits architectures diffusers-models patches-check bench
.PHONY: test-quick test-oldest test-newest test-old-libraries never-stale gguf-check gpu wheels test-wheel test-arm test-windows
.PHONY: test-slow test-newest-python serve-memory

help:
	@echo "make demo           the same pictures eager and accelerated, with the speed-up"
	@echo "make test           the test suite"
	@echo "make test-quick     a sample of it from every layer, in two minutes"
	@echo "make test-slow      the tests of tests/slow.txt, which the suite leaves out"
	@echo "make test-oldest    the suite on the oldest supported releases; 6 GB, and Python 3.12"
	@echo "make test-newest    the suite on the newest releases that install; 6 GB, and Python 3.13"
	@echo "make test-newest-python  the edit generator on Python 3.13, with a CPU torch from conda-forge; needs micromamba"
	@echo "make test-old-libraries  a sample of it on the oldest diffusers and transformers, with this torch"
	@echo "make never-stale    the tests of changes and edits on another target: TARGET=inductor"
	@echo "make gguf-check     load_gguf against llama.cpp on the same files: LLAMA_CPP=the prefix it is installed in"
	@echo "make gpu            tests and benchmarks on CUDA; with no GPU, a rehearsal on the CPU"
	@echo "make wheels         the sdist, and the wheels for Linux on x86-64 and Arm, macOS on Arm and Windows, in dist/"
	@echo "make test-wheel     a wheel and a git URL, each installed in a new environment that has no compiler"
	@echo "make test-arm       the kernels' tests under qemu; test-windows runs them under Wine"
	@echo "make lint           ruff, mypy and the import rules"
	@echo "make sanitize       the C kernels and the loops under AddressSanitizer"
	@echo "make edits          1,000 seeded edits between two starts, and 1,000 writes to weights under int8; none may give a stale result"
	@echo "make serve-memory   2,000 requests to accelshim serve; its memory must stay flat"
	@echo "make architectures  every model class that transformers can generate with, shrunk, against an eager twin"
	@echo "make diffusers-models  the same for the model classes of diffusers"
	@echo "make patches-check  each upstream patch against stock, accelshim and a patched copy"
	@echo "make bench          every row beside eager and its peer, in about 20 minutes; rewrites docs/benchmarks.md. ARGS=ROW only prints"

# A stamp is written after its install, so an interrupted one runs again. Entry points change with pyproject.toml.
$(VENV)/.torch:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip show --quiet torch 2>/dev/null || $(BIN)/python -m pip install $(TORCH)
	@touch $@

$(VENV)/.base: pyproject.toml | $(VENV)/.torch
	$(BIN)/python -m pip install -e .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(VENV)/.torch
	$(BIN)/python -m pip install -e '.[dev,xla]'
	@touch $(VENV)/.base $@

$(VENV)/.bench: pyproject.toml | $(VENV)/.base
	$(BIN)/python -m pip install -e '.[bench]'
	@touch $@

demo: | $(VENV)/.base
	$(BIN)/python examples/demo.py $(ARGS)

# Most of a test is tracing, which uses one core. A test that needs threads asks for them.
test: | $(VENV)/.dev
	OMP_NUM_THREADS=1 $(RUN) $(BIN)/python $(PYTEST) -m "not slow" $(ARGS)

test-slow: | $(VENV)/.dev
	OMP_NUM_THREADS=1 $(RUN) $(BIN)/python $(PYTEST) -m slow $(ARGS)

test-quick: | $(VENV)/.dev
	OMP_NUM_THREADS=1 $(RUN) $(BIN)/python $(PYTEST) $(ARGS) \
		tests/core/test_{enable,same_as_eager,public_names}.py tests/generate/test_{gate,packages}.py \
		tests/lowering/test_{program,rules}.py tests/passes/test_{fusions,repairs}.py tests/native/test_{fusion,sizes}.py \
		tests/kernels/test_matmul.py tests/devices/test_registry.py tests/cli/test_run.py tests/examples/test_docs.py

# The libraries go in first, as a user's would, and installing accelshim must leave them as they are.
test-oldest:
	$(MAKE) test VENV=.venv-oldest PYTHON=$(or $(OLDEST_PYTHON),python3.12) TORCH="torch==2.11.0 $(OLD_LIBRARIES)"

test-newest:
	$(MAKE) test VENV=.venv-newest PYTHON=$(or $(NEWEST_PYTHON),python3.13) TORCH=torch

# From Python 3.12 on, the versions of dicts that the watch compares are kept by torch. PyPI's torch would bring CUDA.
.venv-newest-python/.torch:
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(abspath $(@D)) -c conda-forge python=3.13 'pytorch>=2.11=cpu*' pip
	@touch $@

# Two editable installs must not write to the checkout at once.
.venv-newest-python/.done: pyproject.toml | .venv-newest-python/.torch $(VENV)/.dev
	$(@D)/bin/python -m pip install --quiet --no-compile -e . hypothesis pytest
	@touch $@

test-newest-python: .venv-newest-python/.done
	OMP_NUM_THREADS=1 $(<D)/bin/python -m pytest -q $(ARGS) tests/core/test_edits.py

# They go into a folder that is searched before the environment's own. Neither of them brings a torch.
$(VENV)/old-libraries/.done: Makefile | $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --upgrade --no-warn-conflicts --target $(@D) $(OLD_LIBRARIES)
	@touch $@

test-old-libraries: export PYTEST_DISABLE_PLUGIN_AUTOLOAD = 1# the newer hub client names a plugin that the older lacks
test-old-libraries: $(VENV)/old-libraries/.done
	PYTHONPATH="$(abspath $(<D))" OMP_NUM_THREADS=1 $(RUN) $(BIN)/python -m pytest -q -m "not slow" $(ARGS) \
		tests/generate/test_stock_compile.py tests/generate/test_joining.py tests/devices/test_diffusers_contract.py \
		tests/passes/test_real_models.py

never-stale: | $(VENV)/.dev
	TESTED_TARGET=$(TARGET) OMP_NUM_THREADS=1 $(RUN) $(BIN)/python $(PYTEST) $(ARGS) \
		tests/core/test_changes.py tests/core/test_edits.py tests/core/test_warm_start.py tests/generate/test_never_stale.py

gguf-check: | $(VENV)/.dev
	$(RUN) $(BIN)/python -m tests.weights.llama_cpp $(or $(LLAMA_CPP),$(CONDA_PREFIX),/usr/local) $(ARGS)

# It installs nothing, so that it runs with no network: in .venv if there is one, or else in PYTHON's own environment.
gpu:
	PYTHONPATH="$(abspath src):$$PYTHONPATH" $(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu $(ARGS)

# Each is built from the sdist. Zig compiles for any of these systems on any other.
wheels: export ZIG_GLOBAL_CACHE_DIR ?= $(abspath .kernels/zig)
wheels: | $(VENV)/.dev
	for system in $(SYSTEMS); do $(BIN)/python -m build --no-isolation -C--build-option=--plat-name=$$system || exit; done

test-wheel: | $(VENV)/.dev
	$(RUN) $(BIN)/python -m pytest -q $(ARGS) tests/examples/test_installed.py

test-arm test-windows: test-%: | $(VENV)/.dev
	$(RUN) bash tests/kernels/emulate.sh $* $(ARGS)

lint: | $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

sanitize: sanitize-native sanitize-kernels

sanitize-kernels sanitize-native: sanitize-%: | $(VENV)/.dev
	$(RUN) bash tests/$*/sanitize.sh $(ARGS)

edits: | $(VENV)/.dev
	$(RUN) $(BIN)/python -m tests.core.edits --count 1000 $(ARGS)
	$(RUN) $(BIN)/python -m tests.core.weight_edits --count 1000 $(ARGS)

serve-memory: | $(VENV)/.dev
	$(RUN) $(BIN)/python -m tests.cli.serve_memory $(ARGS)

architectures: | $(VENV)/.dev
	$(RUN) $(BIN)/python -m tests.generate.architectures $(ARGS)

diffusers-models: | $(VENV)/.dev
	$(RUN) $(BIN)/python -m tests.diffusion.models $(ARGS)

patches-check: | $(VENV)/.dev
	$(RUN) $(BIN)/python patches/check.py $(ARGS)

bench: | $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)
