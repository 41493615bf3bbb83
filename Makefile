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
NATIVE := $(shell find csrc -type f)
SOURCES := pyproject.toml CMakeLists.txt $(wildcard cmake/*) $(NATIVE) \
	$(shell find python -name '*.py' -o -name '*.pyi')

.PHONY: train test bench lint format

train: $(VENV)/.installed
	$(BIN)/python examples/train.py $(ARGS)

test: $(VENV)/.installed
	$(BIN)/python -m pytest $(ARGS)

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
