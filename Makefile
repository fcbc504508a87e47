PYTHON ?= python3
VENV ?= .venv
# The release that the kernels are tuned and tested on. It brings Triton 3.6.
TORCH ?= torch==2.11.*
# A later torchao fails to import on torch 2.9, and transformers then fails with it.
TORCHAO := $(if $(findstring 2.9,$(TORCH)),torchao==0.16.*,torchao)
JOBS ?= auto

BIN := $(VENV)/bin
READY := $(VENV)/.ready
PYTEST := $(BIN)/pytest -n $(JOBS) --maxprocesses 8 --dist worksteal

FOREIGN := .venv-foreign

.PHONY: foreign test-targets test-compilers demo test test-slow test-all test-smoke lint bench

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(PYTEST)

test-slow: $(READY)
	$(PYTEST) -m "slow and not exhaustive"

test-all: $(READY)
	$(PYTEST) -m ""

test-smoke: $(READY)
	$(PYTEST) -m smoke

test-targets: $(READY)
	$(PYTEST) -m "" tests/targets/test_vendors.py tests/targets/test_targets.py tests/cli/test_check.py

test-compilers: $(READY) foreign
	$(PYTEST) -m "" tests/targets/test_compilers.py

foreign: $(FOREIGN)/.ready

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python -m bench.operators

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)" "$(TORCHAO)" --editable ".[dev]"
	touch $@

# Huawei's compiler and Triton 3.0. Each installs as `triton`, and Huawei's needs Python 3.11 or older.
$(FOREIGN)/.ready:
	$(PYTHON) -m venv $(FOREIGN)
	$(FOREIGN)/bin/pip install --quiet triton-ascend==3.2.0 ascendnpu-ir==1.2.0 "numpy<2" pybind11 setuptools
	$(FOREIGN)/bin/pip install --quiet --no-deps --upgrade --target $(FOREIGN)/triton-3.0 triton==3.0.0
	touch $@
