# Each target installs what it needs into a virtual environment. CONTRIBUTING.md has the workflow.
PYTHON ?= python3
VENV ?= .venv
# The interpreters that `make wheel` builds for: PYTHONS="python3.10 python3.12"
PYTHONS ?= $(PYTHON)
# A pip requirement. Pin it to choose the build of torch that a new environment gets.
TORCH ?= torch
# Passed on to pytest, the example or the benchmark: make train ARGS="--text book.txt"
ARGS ?=
# The extras of pyproject.toml that the tests run with, separated by commas.
EXTRAS ?= test
# The ROCm that `make hip` builds with. By default it is fetched from conda-forge.
ROCM ?= build/rocm

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet
NATIVE := $(shell find csrc -type f) tests/emulated/checksum.cpp
SCRIPTS := .ci/run tests/compute_sanitizer tests/emulated/run $(wildcard release/*.sh tools/*.sh)
BUILT := $(VENV)/.built
TESTABLE := $(BUILT) $(VENV)/.extras-$(EXTRAS)
LINTERS := $(VENV)/.extras-lint
# The workers share the cores, so idle OpenMP threads must not spin. A -n or -m in ARGS wins.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n $(shell nproc) --maxprocesses 16 --dist worksteal

.PHONY: help build train test quick lengthy hip portable soak sanitize bench lint workflows format wheel clean

help: ## list these targets
	@sed -n 's/^\([a-z]*\):.*## /\1\t/p' Makefile | expand -t 10

build: $(BUILT) ## install in editable mode, compiling only what has changed

train: $(BUILT) ## train a small GPT beside torch.optim.AdamW
	$(BIN)/python examples/train.py $(ARGS)

test: $(TESTABLE) ## run all the tests but the lengthy ones, on every core
	$(PYTEST) -m "not lengthy" $(ARGS)

quick: $(TESTABLE) ## run a subset of the tests, in about a minute
	$(PYTEST) --quick -q $(ARGS)

lengthy: $(TESTABLE) $(VENV)/.torchtitan ## run what `make test` leaves out: examples, recipes, huge tensors and `make hip`
	$(PYTEST) -m lengthy $(ARGS)
	$(MAKE) hip ARGS=

soak: $(TESTABLE) ## run the long forms of the fuzzing, the random histories and the memory checks
	$(BIN)/python -m pytest --soak -m soak $(ARGS)

# $(call install_apart,NAME,FLAGS) installs another build, in the environment build/NAME/venv. An
# editable install would win over PYTHONPATH, so each build needs an environment, which borrows every
# other package.
PACKAGES := -c "import sysconfig; print(sysconfig.get_path('purelib'))"
WITH_TOOLS := PATH="$(abspath $(BIN)):$$PATH"
define install_apart
$(BIN)/python -m venv --without-pip build/$(1)/venv
$(BIN)/python $(PACKAGES) > "$$(build/$(1)/venv/bin/python $(PACKAGES))/borrowed.pth"
$(WITH_TOOLS) build/$(1)/venv/bin/python -m pip install --quiet --no-deps --no-build-isolation \
	--ignore-installed --editable . $(2)
endef
# $(call platform,HIP,PORTABLE). These builds share one folder, and so every object but the GPU's.
platform = -C build-dir=build/editable -C cmake.define.FUSED_OPTIM_HIP=$(1) \
	-C cmake.define.FUSED_OPTIM_PORTABLE=$(2)

# conda-forge's ROCm needs its own C++ library, and torch would load the system's first.
hip: export ROCM_PATH := $(abspath $(ROCM))
hip: export PYTORCH_ROCM_ARCH ?= gfx942
hip: $(TESTABLE) $(ROCM)/include/hip ## build for an AMD GPU, and run the tests that need none
	$(call install_apart,hip,$(call platform,ON,OFF))
	LD_PRELOAD=$(wildcard $(ROCM_PATH)/lib/libstdc++.so.6) \
		$(WITH_TOOLS) build/hip/venv/bin/python -m pytest -m hip tests/native/test_hip.py $(ARGS)

portable: $(TESTABLE) ## run the GPU tests on a CUDA build that makes HIP's choices
	$(call install_apart,portable,$(call platform,OFF,ON))
	$(WITH_TOOLS) build/portable/venv/bin/python -m pytest -m cuda $(ARGS)

# Python is not built with the sanitizers, so their runtime must be loaded first, and the C++ library
# with it. Leaks are left to the soak tests, because Python itself frees little at exit.
sanitize: $(VENV)/.builders $(VENV)/.extras-$(EXTRAS) ## run the tests under ASan and UBSan, on the CPU
	$(call install_apart,sanitized,-C build-dir=build/sanitized/cmake -C install.strip=false \
		-C cmake.define.FUSED_OPTIM_SANITIZE=ON -C cmake.define.FUSED_OPTIM_CUDA=OFF)
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 CUDA_VISIBLE_DEVICES= \
		$(WITH_TOOLS) build/sanitized/venv/bin/python -m pytest -m "not huge" $(ARGS)

bench: $(BUILT) ## time the optimizers beside the peers that are installed
	$(BIN)/python -m fused_optim.bench $(ARGS)

# Comparing _C.pyi with the module needs a build, so that check runs only when the build is current.
lint: $(LINTERS) ## check style, types and layers, compiling nothing
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/shellcheck $(SCRIPTS)
	$(BIN)/mypy
	PYTHONPATH=python $(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/python tools/check_includes.py
	@if $(MAKE) --no-print-directory --question $(BUILT); then \
		$(BIN)/stubtest --concise --ignore-unused-allowlist \
			--allowlist tools/stubtest_allowlist.txt --mypy-config-file pyproject.toml fused_optim._C; \
	else echo "_C.pyi was not compared with the module: run make build first"; fi

workflows: $(LINTERS) build/actionlint ## check the workflow files of a hosted repository
	$(WITH_TOOLS) build/actionlint/bin/actionlint

format: $(LINTERS) ## reformat the Python and the C++, compiling nothing
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format --quiet
	@$(BIN)/clang-format -i $(NATIVE)

wheel: ## build the sdist, and a manylinux wheel for each of PYTHONS, into dist/
	$(PYTHON) -m venv build/release
	build/release/bin/python -m pip install --quiet build auditwheel wheel
	release/wheel.sh build/release/bin/python $(PYTHONS)

clean: ## remove builds and caches; the environment keeps its other packages
	[ ! -e $(BUILT) ] || $(BIN)/python -m pip uninstall --quiet --yes fused-optim
	rm -rf $(BUILT) build dist .hypothesis .mypy_cache .pytest_cache .ruff_cache
	find benchmarks examples python tests tools -name __pycache__ -prune -exec rm -rf {} +

# --only-deps needs this release of pip.
$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) "$(TORCH)"
	$(INSTALL) "pip>=26.3"
	touch $@

# The constraint keeps the newest torchvision, which timm needs, from replacing torch.
$(VENV)/.extras-%: $(VENV)/.created pyproject.toml
	$(BIN)/python -m pip freeze | grep '^torch==' > $(VENV)/torch.txt
	$(INSTALL) --only-deps ".[$*]" --constraint $(VENV)/torch.txt
	touch $@

$(VENV)/.builders: $(VENV)/.created pyproject.toml
	$(INSTALL) --group build
	touch $@

$(VENV)/.torchtitan: $(VENV)/.created pyproject.toml
	$(INSTALL) --no-deps --group torchtitan
	touch $@

build/actionlint:
	tools/conda_create.sh $@ actionlint

build/rocm/include/hip: | $(VENV)/.created
	tools/install_rocm.sh $(BIN)/python build/rocm

# Python files are used where they stand. An isolated build would find its headers at new paths
# each time, and so would compile everything again.
$(BUILT): $(VENV)/.builders CMakeLists.txt $(wildcard cmake/*) $(NATIVE)
	$(WITH_TOOLS) $(INSTALL) --no-build-isolation --editable . $(call platform,AUTO,OFF)
	touch $@
