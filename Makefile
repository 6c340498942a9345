PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALL ?= $(BIN)/pip install --quiet
SOURCES := __init__.py cli.py analyze commands extract planning questions report schemas store study

.PHONY: install demo test test-quick lint docs benchmark check-gpu

install: $(VENV)/.installed

$(VENV)/.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --constraint constraints.txt --editable ".[extract,dev]"
	touch $@

demo: install
	$(BIN)/cogex demo

# A process on each core, with one thread each: torch's threads crawl when they share a core.
# Files are handed out in the order that tests/conftest.py gives, with the slow ones first.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 \
	--dist loadfile --no-loadscope-reorder

test: install
	$(PYTEST) $(ARGS)

test-quick: install
	$(PYTEST) -m "not slow and not real_model" $(ARGS)

# The repository's root is the package, and mypy and import-linter find packages by folder name.
# So both run beside a folder named cogex that links to the sources.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/lint/cogex
	ln -sf $(abspath $(SOURCES)) build/lint/cogex
	cd build/lint && $(BIN)/mypy --config-file ../../pyproject.toml --explicit-package-bases cogex
	cd build/lint && $(BIN)/lint-imports --no-logo ../../pyproject.toml

docs: install
	$(BIN)/mkdocs build --strict

check-gpu: install
	$(BIN)/python benchmarks/gpu.py $(ARGS)

# The tools that cogex is timed against need other versions, so they get their own environment.
benchmark: install build/peers/.installed
	$(BIN)/python benchmarks/speed --peers build/peers/bin/python $(ARGS)

build/peers/.installed: benchmarks/speed/peers.txt
	$(PYTHON) -m venv build/peers
	build/peers/bin/pip install --quiet --requirement $<
	touch $@
