PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv
# torchft, which elastic training needs, has no build for a later Python. uv finds or downloads this one.
OLDEST_PYTHON := 3.13
OLDEST_VENV := PYENV_VERSION=$(OLDEST_PYTHON) $(UV) venv --clear --python $(OLDEST_PYTHON)
ELASTIC_TESTS := tests/elastic tests/test_race.py::test_torchfts_diloco_without_an_outer_step_is_plain_averaging
GPU_TESTS := tests/ops tests/methods tests/engine tests/local_sgd tests/sync/test_invariants.py tests/sync/test_fsdp.py

# uv compiles no bytecode. Without a cache of it, each of the tests' many processes would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-main test-slow test-elastic test-oldest lint docs gpu install

demo: install
	$(BIN)/python examples/demo.py

# The same on every machine. `make gpu` has the tests for a GPU.
test: export CUDA_VISIBLE_DEVICES =
test: install .venv-elastic/installed
	$(MAKE) -j 2 test-main test-elastic

# Ranks often wait for each other, so it takes three workers to fill two cores.
test-main: install
	$(BIN)/python -m pytest -q -n 3 --dist worksteal -m "not slow" $(addprefix --deselect=,$(ELASTIC_TESTS))

test-slow: export CUDA_VISIBLE_DEVICES =
test-slow: install .venv-elastic/installed
	$(BIN)/python -m pytest -q -n 2 -m slow --deselect=tests/elastic
	.venv-elastic/bin/python -m pytest -q -p no:cacheprovider -m slow tests/elastic

test-elastic: .venv-elastic/installed
	.venv-elastic/bin/python -m pytest -q -p no:cacheprovider -m "not slow" $(ELASTIC_TESTS)

# The floors are resolved on their own, so that the test tools, which have none, stay recent.
test-oldest: install
	$(OLDEST_VENV) .venv-oldest
	$(UV) pip compile --python .venv-oldest --resolution lowest-direct --no-deps --all-extras pyproject.toml \
		-o .venv-oldest/floors.txt
	$(UV) pip install --python .venv-oldest -r .venv-oldest/floors.txt --group test -e .
	.venv-oldest/bin/python -m pytest -q -n 2 $(TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: install
	$(BIN)/mkdocs build

# On a machine with a GPU: the kernels against their twins, training through them, and the tables of times.
gpu: install
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	$(BIN)/python -m pytest -q -n 8 $(GPU_TESTS)
	mkdir -p runs
	$(BIN)/python -m benchmarks.codecs --inputs all --seconds 0.05 > runs/gpu.md
	$(BIN)/python -m benchmarks.codecs --inputs 25MiB 256MiB --columns busy compiled \
		--methods quantization signsgd topk:k=0.0078125,block_size=128 >> runs/gpu.md
	$(BIN)/python -m benchmarks.overhead >> runs/gpu.md
	$(BIN)/python -m benchmarks.overhead --layers 24 --width 2048 slow-link slow-link:offload=true >> runs/gpu.md
	cat runs/gpu.md

install: .venv/installed

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install uv
	$(UV) pip install --python .venv -r requirements-dev.txt -e .
	touch $@

.venv-elastic/installed: .venv/installed
	$(OLDEST_VENV) .venv-elastic
	$(UV) pip install --python .venv-elastic -c requirements-dev.txt -e '.[elastic,lightning,transformers]' \
		cloudpickle hypothesis pytest pytest-timeout pytest-xdist schedulefree scikit-learn
	touch $@
