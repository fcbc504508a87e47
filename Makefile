PYTHON ?= python3
VENV ?= .venv
# The release that the kernels are tuned and tested on. It brings Triton 3.6.
TORCH ?= torch==2.11.*
JOBS ?= auto

BIN := $(VENV)/bin
READY := $(VENV)/.ready
PYTEST := $(BIN)/pytest -n $(JOBS) --maxprocesses 8

.PHONY: demo test test-slow test-all test-smoke lint bench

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

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python -m bench.operators

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@
