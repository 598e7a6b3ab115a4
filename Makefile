# Each target first sets up what it lacks, inside .venv and build/.

PYTHON ?= python3
# Debian's dataset-fashion-mnist, or any folder with MNIST's four files.
IMAGES ?= /usr/share/datasets/fashion-mnist
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
PYTEST := $(BIN)/python -m pytest
BUILD := build/python
TOOLS := $(CURDIR)/build/tools
# Ninja would try to join make's pool of jobs, and cannot.
COMPILE := MAKEFLAGS= cmake --build
SIDE_BY_SIDE = --no-print-directory --jobs=$(JOBS) --keep-going --output-sync=target
export PATH := $(CURDIR)/$(BIN):$(TOOLS)/python/bin:$(PATH)
export CMAKE_PREFIX_PATH := $(TOOLS)/cpp/usr:$(CMAKE_PREFIX_PATH)
export I18NPATH := $(TOOLS)/python/usr/share/i18n
# pip compiles nothing, so each process would spend many seconds on the frameworks' source.
unexport PYTHONDONTWRITEBYTECODE

CORE_FILES := CMakeLists.txt python/CMakeLists.txt $(shell find cmake include src cli python/bindings)
CPP_FILES := $(shell find include src cli python/bindings tests examples benchmarks -name '*.[ch]pp')
# Prints the requirements that pyproject.toml lists under the given keys, one a line.
REQUIREMENTS = $(BIN)/python -c "import tomllib; \
	print(*tomllib.load(open('pyproject.toml', 'rb'))$(1), sep='\n')"

# The longest come first, so that no core is left with one of them at the end.
SUITES := test-torch test-tensorflow test-kernels test-cpp test-python
CHECKS := sanitize test-install threads
LINTS := lint-cpp lint-libtorch lint-python
QUICK := quick-tensorflow quick-torch quick-core
OLDEST_torch := "torch==2.11.*" "torchvision==0.26.*"
OLDEST_tensorflow := "tensorflow==2.19.*" "keras==3.8.*"
.PHONY: setup everything demo demo-cpp example-cpp test $(SUITES) quick $(QUICK) other-checks check $(CHECKS) \
	test-samples oldest oldest-torch oldest-tensorflow bench gpu gpu-libtorch lint $(LINTS) format stubs
.DELETE_ON_ERROR:

setup:
	@$(MAKE) $(SIDE_BY_SIDE) everything

everything: .venv/.extra-torch .venv/.package .venv/.extra-tensorflow .venv/.extra-demo .venv/.extra-dev

demo:
	@$(MAKE) $(SIDE_BY_SIDE) .venv/.package .venv/.extra-tensorflow .venv/.extra-demo
	$(BIN)/python examples/keras_demo.py $(ARGS)

demo-cpp: example-cpp
	@test -d "$(IMAGES)" || { echo "There is no $(IMAGES): install dataset-fashion-mnist," \
		"or give a folder of MNIST-format files as IMAGES=..." >&2; exit 2; }
	build/example/train_images "$(IMAGES)" $(ARGS)

# It is a project of its own, which sees only the installed package.
example-cpp: $(BUILD)/.configured
	$(COMPILE) $(BUILD) --target remate_libtorch
	cmake --install $(BUILD) --component development --prefix build/installed > /dev/null
	MAKEFLAGS= cmake -S examples/cpp -B build/example -G Ninja --log-level=WARNING \
		"-DCMAKE_PREFIX_PATH=$(CURDIR)/build/installed" -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
	$(COMPILE) build/example

# Each framework gets its own process. ALSO names more targets for the same pool of jobs.
test: setup
	@$(MAKE) $(SIDE_BY_SIDE) $(SUITES) $(ALSO)

test-cpp: example-cpp
	$(COMPILE) $(BUILD) --target remate_tests remate_libtorch_tests
	ctest --test-dir $(BUILD) --output-on-failure

test-python: everything $(TOOLS)/python/.fetched
	$(PYTEST) tests/python

test-torch: everything
	$(PYTEST) tests/torch

test-tensorflow: everything
	TF_ENABLE_ONEDNN_OPTS=1 $(PYTEST) tests/tensorflow

# oneDNN changes TensorFlow's kernels and its allocator.
test-kernels: everything
	TF_ENABLE_ONEDNN_OPTS=0 $(PYTEST) tests/tensorflow -m "kernels and not slow"

# For each change as you make it: the main paths of each part, in about two minutes.
quick: setup
	@$(MAKE) $(SIDE_BY_SIDE) $(QUICK)

quick-core: $(BUILD)/.configured
	$(BIN)/python -m ruff check
	$(COMPILE) $(BUILD) --target remate_tests
	ctest --test-dir $(BUILD) --output-on-failure --label-regex core -E "^(Windows|LargestBatch)"
	$(PYTEST) $(patsubst %,tests/python/test_%.py,cli package docs)

quick-torch: everything
	$(PYTEST) $(patsubst %,tests/torch/test_%.py,known_paths step_scope savings)

quick-tensorflow: everything
	$(PYTEST) $(patsubst %,tests/tensorflow/test_%.py,function interface)

# What CI adds to the tests.
other-checks: $(CHECKS) $(LINTS) demo-cpp

# The slow checks, which `make test` leaves out.
check: setup
	@$(MAKE) $(SIDE_BY_SIDE) $(CHECKS)
	@$(MAKE) --no-print-directory test-samples

# The oldest releases that the manual promises, in front of the newest on Python's path.
oldest: setup
	@$(MAKE) $(SIDE_BY_SIDE) oldest-torch oldest-tensorflow

oldest-torch oldest-tensorflow: oldest-%: everything build/oldest/%/.installed
	PYTHONPATH=$(CURDIR)/build/oldest/$* $(PYTEST) tests/$* $(ARGS)

build/oldest/%/.installed: | .venv/.build-tools
	$(PIP) --upgrade --no-warn-conflicts --target $(@D) $(OLDEST_$*)
	@touch $@

test-samples: everything
	REMATE_TEST_SAMPLES=all OMP_NUM_THREADS=1 $(PYTEST) -n $(JOBS) tests/torch/test_op_samples.py tests/torch/test_divergence.py

sanitize threads: .venv/.build-tools $(TOOLS)/cpp/.fetched
	MAKEFLAGS= cmake --preset $@ --log-level=WARNING
	$(COMPILE) --preset $@
	ctest --preset $@

test-install: everything example-cpp
	$(PYTEST) tests/install

# Each part runs, even if an earlier one misses a target.
bench: everything .venv/.extra-bench
	$(BIN)/python benchmarks/language_models.py; first=$$?; \
		$(BIN)/python benchmarks/long_contexts.py; second=$$?; \
		$(BIN)/python benchmarks/process_memory.py; third=$$?; \
		$(BIN)/python benchmarks/offload.py || third=1; \
		$(BIN)/python benchmarks/keras_speed.py || third=1; \
		$(BIN)/python benchmarks/peers.py torch $(ARGS); fourth=$$?; \
		$(BIN)/python benchmarks/peers.py tensorflow $(ARGS) && exit $$((first | second | third | fourth))

# The benchmarks run even if one misses a target.
gpu: .venv/.package .venv/.extra-torch .venv/.extra-dev .venv/.extra-bench gpu-libtorch
	REMATE_TEST_DEVICE=cuda $(PYTEST) tests/torch
	status=0; $(BIN)/python benchmarks/out_of_memory.py || status=1; \
		for each in language_models.py offload.py "peers.py torch"; \
		do $(BIN)/python benchmarks/$$each --device cuda || status=1; done; exit $$status

gpu-libtorch: $(BUILD)/.configured
	$(COMPILE) $(BUILD) --target remate_libtorch_tests
	CUBLAS_WORKSPACE_CONFIG=:4096:8 LD_PRELOAD=libtorch_cuda.so \
		$(BUILD)/tests/cpp/remate_libtorch_tests --gtest_filter='LibtorchCuda.*'

lint: setup
	@$(MAKE) $(SIDE_BY_SIDE) $(LINTS)

lint-python: everything
	$(BIN)/python -m ruff check
	$(BIN)/python -m ruff format --check
	$(BIN)/python -m mypy

lint-cpp: $(BUILD)/.configured
	clang-format --dry-run --Werror $(CPP_FILES)
	run-clang-tidy -quiet -j $(JOBS) -p $(BUILD) '^(?!.*(/site-packages/|/_deps/|libtorch))'

# libtorch declares a Tensor that it never defines, and one check takes that for ours.
lint-libtorch: OTHER_CHECKS := -checks=-bugprone-forward-declaration-namespace
lint-libtorch: example-cpp
	run-clang-tidy -quiet -j $(JOBS) $(OTHER_CHECKS) -p $(BUILD) libtorch
	clang-tidy --quiet $(OTHER_CHECKS) -p build/example examples/cpp/train_images.cpp

format: .venv/.extra-dev
	clang-format -i $(CPP_FILES)
	$(BIN)/python -m ruff check --select I --fix
	$(BIN)/python -m ruff format

stubs: .venv/.package
	$(BIN)/python -m nanobind.stubgen --quiet --module remate._core --output-file python/remate/_core.pyi

$(BIN)/python:
	@$(PYTHON) -c "import sys; sys.exit('Remate needs Python 3.11 or later: make PYTHON=...' \
		if sys.version_info < (3, 11) else 0)"
	$(PYTHON) -m venv .venv

.venv/.build-tools: pyproject.toml | $(BIN)/python
	@$(call REQUIREMENTS,['build-system']['requires']) > $@.txt
	$(PIP) cmake ninja -r $@.txt
	@touch $@

# The extras share dependencies, so only one installs at a time.
.venv/.extra-%: pyproject.toml | .venv/.build-tools
	@$(call REQUIREMENTS,['project']['optional-dependencies']['$*']) > $@.txt
	flock .venv/.installing $(PIP) -r $@.txt
	@touch $@

.venv/.package: .venv/.build-tools $(CORE_FILES)
	$(PIP) --no-build-isolation --editable . --config-settings=build-dir=$(BUILD)
	@touch $@

$(TOOLS)/%/.fetched: tests/fetch_tools.sh
	rm -rf $(@D)
	tests/fetch_tools.sh $* $(@D)
	@touch $@

# The tests link to the core that the package was built from, so it compiles once.
$(BUILD)/.configured: .venv/.package .venv/.extra-torch $(TOOLS)/cpp/.fetched
	test -f $(BUILD)/CMakeCache.txt || { rm .venv/.package && $(MAKE) .venv/.package; }
	cmake -S . -B $(BUILD) -DREMATE_BUILD_TESTS=ON -DREMATE_BUILD_LIBTORCH=ON --log-level=WARNING
	@touch $@
