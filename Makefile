PYTHON ?= python3
BIN := .venv/bin

FAULT_SEEDS ?= 30

.PHONY: demo test lint faults soak soak-seeded soak-timed suites

demo: .venv/product
	$(BIN)/p2node demo

# Tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE, each would compile the sources again.
test: lint
	$(BIN)/python -m compileall -q elements overlog chord dbops p2node
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

faults: .venv/tools
	FAULT_SEEDS=$(FAULT_SEEDS) $(BIN)/pytest -q -n 2 -m '' tests/dbops/faults -k strictly_serializable

soak: .venv/tools
	$(BIN)/pip install -q -e '.[soak]' || echo 'atheris cannot be installed here, so the fuzzers will be skipped'
	$(BIN)/python -m compileall -q elements overlog chord dbops p2node
	$(MAKE) -j 2 -k soak-seeded soak-timed

soak-seeded: .venv/tools
	$(BIN)/pytest -q -n 2 -m soak --ignore tests/soak

# These run for a fixed time and mostly wait, so they run beside the others.
soak-timed: .venv/tools
	$(BIN)/pytest -q -m soak tests/soak

suites: .venv/tools
	$(BIN)/pip install -q Django==5.2.20 SQLAlchemy==2.1.10 libsql==0.1.11
	$(BIN)/python -m tests.suites $(PARTS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/product: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/tools: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[test]'
	touch $@ .venv/product
