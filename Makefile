PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint gpu install

demo: install
	$(BIN)/python examples/demo.py

test: install
	$(BIN)/python -m pytest -q -n 2

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# On a machine with a GPU: the kernels against their twins, training through them, and the tables of times.
gpu: install
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	$(BIN)/python -m pytest -q tests/ops/parity.py tests/sync/test_register.py -k "parity or kernels"
	$(BIN)/python -m pytest -q tests/sync/test_invariants.py -k "default and (agree or scale)"
	mkdir -p runs
	$(BIN)/python -m benchmarks.codecs --inputs all --seconds 0.05 > runs/gpu.md
	$(BIN)/python -m benchmarks.codecs --inputs 25MiB 256MiB --columns busy compiled \
		--methods quantization signsgd topk:k=0.0078125,block_size=128 >> runs/gpu.md
	$(BIN)/python -m benchmarks.overhead >> runs/gpu.md
	cat runs/gpu.md

install: .venv/installed

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install torch==2.13.0
	$(BIN)/pip install -r requirements-dev.txt -e .
	touch $@
