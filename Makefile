PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup train test test-system bench

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[test]'
	touch $@

train: setup
	$(BIN)/python train.py +experiment=llama_pp4

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest

test-system: setup
	sh tests/system/requirements.sh
	$(BIN)/pytest -m system

bench: setup
	$(BIN)/python -m benchmarks.throughput
