# Everything is installed into .venv. To use an environment that has your own build of torch: make VENV=/path/to/it
VENV ?= .venv
BIN := $(VENV)/bin
CPP := $(wildcard cuda/*.h cuda/*.cpp tests/native/*.cpp tests/native/fake/*.cpp)

.PHONY: demo test lint

demo: $(VENV)/smartmoe-installed
	rm -rf build/demo-trace
	$(BIN)/torchrun --standalone --nproc-per-node=2 examples/train_lm.py --trace build/demo-trace
	$(BIN)/smartmoe report build/demo-trace

test: $(VENV)/smartmoe-dev-installed
	PATH="$(abspath $(BIN)):$$PATH" pytest

lint: $(VENV)/smartmoe-dev-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run -Werror $(CPP)

$(BIN)/python:
	python3 -m venv $(VENV)

$(VENV)/smartmoe-installed: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

$(VENV)/smartmoe-dev-installed: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev]"
	$(BIN)/python -m pip install --no-deps --upgrade --target build $(HEADERS)
	touch $@

# The real headers, against which the tests check the stream manager's own declarations.
HEADERS := nvidia-nccl-cu13 $(if $(wildcard /usr/local/cuda/include),,nvidia-cuda-runtime nvidia-cuda-crt nvidia-cuda-cccl nvidia-nvtx)
