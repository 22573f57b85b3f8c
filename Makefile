PYTHON ?= python3
VENV ?= .venv
RANKS ?= 2
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

.PHONY: demo test test-all lint check-install benchmark

demo: $(VENV)/.run
	OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --local-addr 127.0.0.1 \
		--nproc-per-node $(RANKS) examples/next_item.py $(ARGS)

test: $(VENV)/.dev
	$(PYTEST) -m "not slow" $(ARGS)

test-all: $(VENV)/.dev
	$(PYTEST) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

check-install:
	PYTHON=$(PYTHON) .ci/check-install

benchmark: $(VENV)/.dev
	$(BIN)/python -m benchmarks.training $(ARGS)

$(VENV)/.run: requirements/run.txt setup.py
	$(PYTHON) -m venv $(VENV)
	$(PIP) -r requirements/run.txt
	$(PIP) --no-deps --editable .
	touch $@

# TorchRec requires the CUDA build of FBGEMM, which cannot be imported without a driver.
$(VENV)/.dev: $(VENV)/.run requirements/dev.txt
	$(PIP) -r requirements/run.txt -r requirements/dev.txt
	$(PIP) --no-deps torchrec==1.9.2
	touch $@
