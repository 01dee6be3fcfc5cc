# Every target first sets up .venv, unless it is there. ARGS goes to the command: make demo ARGS="--steps 10"
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
RUN := PATH="$(abspath $(BIN)):$$PATH"

.PHONY: help demo test lint sanitize sanitize-kernels sanitize-native edits architectures diffusers-models patches-check bench

help:
	@echo "make demo           the same pictures eager and accelerated, with the speed-up"
	@echo "make test           the test suite"
	@echo "make lint           ruff, mypy and the import rules"
	@echo "make sanitize       the C kernels and generated code under AddressSanitizer"
	@echo "make edits          1,000 seeded edits between two starts; none may give a stale result"
	@echo "make architectures  every model class that transformers can generate with, shrunk, against an eager twin"
	@echo "make diffusers-models  the same for the model classes of diffusers"
	@echo "make patches-check  each upstream patch against stock, accelshim and a patched copy"
	@echo "make bench          eager, Inductor, OpenVINO and accelshim; rewrites the tables of docs/benchmarks.md"

# A stamp is written after its install, so an interrupted one runs again. Entry points change with pyproject.toml.
$(VENV)/.base: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip show --quiet torch 2>/dev/null || $(BIN)/python -m pip install $(TORCH)
	$(BIN)/python -m pip install -e .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(VENV)/.base
	$(BIN)/python -m pip install -e '.[dev,xla]'
	@touch $@

$(VENV)/.bench: | $(VENV)/.base
	$(BIN)/python -m pip install -e '.[bench]'
	@touch $@

demo: | $(VENV)/.base
	$(BIN)/python examples/demo.py $(ARGS)

# Most of a test is tracing, which uses one core. A test that needs threads asks for them.
test: | $(VENV)/.dev
	OMP_NUM_THREADS=1 $(RUN) $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: | $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

sanitize: sanitize-native sanitize-kernels

sanitize-kernels sanitize-native: sanitize-%: | $(VENV)/.dev
	$(RUN) bash tests/$*/sanitize.sh

edits: | $(VENV)/.dev
	$(RUN) $(BIN)/python -m tests.core.edits --count 1000 $(ARGS)

architectures: | $(VENV)/.dev
	$(RUN) $(BIN)/python -m tests.generate.architectures $(ARGS)

diffusers-models: | $(VENV)/.dev
	$(RUN) $(BIN)/python -m tests.diffusion.models $(ARGS)

patches-check: | $(VENV)/.dev
	$(RUN) $(BIN)/python patches/check.py $(ARGS)

bench: | $(VENV)/.bench
	$(BIN)/python -m benchmarks.denoisers $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m benchmarks.pipelines && $(BIN)/python -m benchmarks.ops)
