# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
# A pip requirement. Pin it to choose a build of torch.
TORCH ?= torch
# Passed on to pytest, the example or the benchmark: make train ARGS="--text book.txt"
ARGS ?=

# Extras of pyproject.toml.
EXTRAS ?= test,lint

BIN := $(VENV)/bin
NATIVE := $(shell find csrc -type f) tests/emulated/checksum.cpp
SOURCES := pyproject.toml CMakeLists.txt $(wildcard cmake/*) $(NATIVE) \
	$(shell find python -name '*.py' -o -name '*.pyi')

.PHONY: train test soak sanitize bench wheel lint format

train: $(VENV)/.installed
	$(BIN)/python examples/train.py $(ARGS)

test: $(VENV)/.installed
	$(BIN)/python -m pytest $(ARGS)

soak: $(VENV)/.installed
	$(BIN)/python -m pytest --soak -m soak $(ARGS)

# Python is not built with the sanitizers, so their runtime must be loaded first, and the C++ library
# with it. Leaks are left to the soak tests: Python itself frees little at exit.
sanitize: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target build/sanitized . \
		-C cmake.define.FUSED_OPTIM_SANITIZE=ON -C cmake.define.FUSED_OPTIM_CUDA=OFF -C install.strip=false
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 CUDA_VISIBLE_DEVICES= \
		PYTHONPATH=$(CURDIR)/build/sanitized $(BIN)/python -m pytest -m "not huge" $(ARGS)

wheel:
	$(PYTHON) -m venv build/release
	build/release/bin/python -m pip install --quiet build auditwheel wheel
	release/wheel.sh build/release/bin/python

bench: $(VENV)/.installed
	$(BIN)/python -m fused_optim.bench $(ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/mypy

format: $(VENV)/.installed
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE)

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)"
	touch $@

$(VENV)/.installed: $(VENV)/.created $(SOURCES)
	$(BIN)/python -m pip install --quiet ".[$(EXTRAS)]"
	touch $@
