PYTHON ?= python3
BIN := .venv/bin
UV ?= $(BIN)/uv
# A version or a path. The newest is the last one for which torch has wheels.
OLDEST_PYTHON ?= $(shell sed -n 's/^requires-python = ">=\([0-9.]*\).*/\1/p' pyproject.toml)
NEWEST_PYTHON ?= 3.15

.PHONY: demo test test-oldest test-newest lint docs gpu install

demo: install
	$(BIN)/python examples/demo.py

# The same on every machine. `make gpu` has the tests for a GPU.
test: export CUDA_VISIBLE_DEVICES =
test: install
	$(BIN)/python -m pytest -q -n 2

# The floors are resolved on their own, so that the test tools, which have none, stay recent.
test-oldest: $(UV)
	$(UV) venv --clear --python $(OLDEST_PYTHON) .venv-oldest
	$(UV) pip compile --python .venv-oldest --resolution lowest-direct --no-deps --all-extras pyproject.toml \
		-o .venv-oldest/floors.txt
	$(UV) pip install --python .venv-oldest -r .venv-oldest/floors.txt --group test -e .
	.venv-oldest/bin/python -m pytest -q -n 2 $(TESTS)

test-newest: $(UV)
	$(UV) venv --clear --python $(NEWEST_PYTHON) .venv-newest
	$(UV) pip install --python .venv-newest -r pyproject.toml --all-extras --group test -e .
	.venv-newest/bin/python -m pytest -q -n 2 $(TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: install
	$(BIN)/mkdocs build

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

$(BIN)/uv:
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install uv
