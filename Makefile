PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

CUDA_BIN := .venv-cuda/bin
CUDA_TORCH ?= $(shell sed -n 's/^ARG TORCH=//p' docker/Dockerfile)
CUDA_READY := .venv-cuda/.ready-$(CUDA_TORCH)

.PHONY: setup setup-cuda train test test-system test-cuda bench wheels

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[test]'
	touch $@

setup-cuda: $(CUDA_READY)

$(CUDA_READY): pyproject.toml constraints.txt
	rm -f .venv-cuda/.ready*
	$(PYTHON) -m venv .venv-cuda
	grep -v '^torch==' constraints.txt > .venv-cuda/constraints.txt
	$(CUDA_BIN)/pip install --quiet --constraint .venv-cuda/constraints.txt \
		'torch==$(CUDA_TORCH)' --editable '.[test,null-cuda,fla]'
	touch $@

train: setup
	$(BIN)/python train.py +experiment=llama_pp4

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 3 --dist worksteal

test-system: setup
	sh tests/system/requirements.sh
	$(BIN)/pytest -m system

test-cuda: setup-cuda
	$(CUDA_BIN)/pytest tests/cuda --numprocesses 2 --timeout 900

wheels:
	$(PYTHON) -m tools.pack_wheels

bench: setup
	$(BIN)/python -m benchmarks.deep_pipeline
	$(BIN)/python -m benchmarks.throughput
	$(BIN)/python -m benchmarks.experts
	$(BIN)/python -m benchmarks.experts --runs tenfold
	$(BIN)/python -m benchmarks.chat
	$(BIN)/python -m benchmarks.hybrid
	$(BIN)/python -m benchmarks.adapters
	$(BIN)/python -m benchmarks.preferences
	$(BIN)/python -m benchmarks.own_loop
