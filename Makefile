PYTHON ?= python3
VENV ?= .venv
# A GPU build of torch pins its own Triton; a CPU build gets the newest that the Gluon path supports.
PINS ?= torch==2.13.0 'triton<3.10'
# On a GPU, a test worker needs up to 14 GB of its memory.
WORKERS ?= auto
ARGS ?=

BIN := $(VENV)/bin
READY := $(VENV)/installed

.PHONY: check test bench build lint clean

check: build
	$(BIN)/dropin check $(ARGS)

test: $(READY)
	$(BIN)/pytest --numprocesses $(WORKERS) --maxprocesses 8 --dist worksteal $(ARGS)

bench: $(READY)
	$(BIN)/dropin bench $(ARGS)

build: $(READY)
	$(BIN)/dropin build

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

clean:
	rm -rf build kernels/*/build

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install $(PINS) --editable '.[test,lint]'
	touch $@
