# Each target first sets up what it lacks, inside .venv and build/.

PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
BUILD := build/python
export PATH := $(CURDIR)/$(BIN):$(PATH)

CORE_FILES := CMakeLists.txt python/CMakeLists.txt $(shell find cmake include src cli python/bindings)
CPP_FILES := $(shell find include src cli python/bindings tests -name '*.[ch]pp')
# Prints the requirements that pyproject.toml lists under the given keys, one a line.
REQUIREMENTS = $(BIN)/python -c "import tomllib; \
	print(*tomllib.load(open('pyproject.toml', 'rb'))$(1), sep='\n')"

.PHONY: setup demo test test-cpp test-python lint format stubs
.DELETE_ON_ERROR:

setup: .venv/.package .venv/.extra-tensorflow .venv/.extra-torch .venv/.extra-demo .venv/.extra-dev

demo: .venv/.package .venv/.extra-tensorflow .venv/.extra-demo
	$(BIN)/python examples/keras_demo.py $(ARGS)

test: test-cpp test-python

test-cpp: $(BUILD)/.configured
	cmake --build $(BUILD) --target remate_tests
	ctest --test-dir $(BUILD) --output-on-failure --parallel 2

# Each framework gets its own process. oneDNN changes TensorFlow's kernels and its allocator.
test-python: setup
	$(BIN)/python -m pytest tests/python
	$(BIN)/python -m pytest tests/torch
	TF_ENABLE_ONEDNN_OPTS=1 $(BIN)/python -m pytest tests/tensorflow
	TF_ENABLE_ONEDNN_OPTS=0 $(BIN)/python -m pytest tests/tensorflow -m "kernels and not slow"

lint: setup $(BUILD)/.configured
	clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/python -m ruff check
	$(BIN)/python -m ruff format --check
	$(BIN)/python -m mypy
	printf '%s\n' $(filter %.cpp,$(CPP_FILES)) | \
		xargs -n 1 -P "$$(getconf _NPROCESSORS_ONLN)" clang-tidy --quiet -p $(BUILD)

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
	$(call REQUIREMENTS,['build-system']['requires']) > $@.txt
	$(PIP) cmake ninja -r $@.txt
	@touch $@

.venv/.extra-%: pyproject.toml | $(BIN)/python
	$(call REQUIREMENTS,['project']['optional-dependencies']['$*']) > $@.txt
	$(PIP) -r $@.txt
	@touch $@

.venv/.package: .venv/.build-tools $(CORE_FILES)
	$(PIP) --no-build-isolation --editable . --config-settings=build-dir=$(BUILD)
	@touch $@

# The tests link to the core that the package was built from, so it compiles once.
$(BUILD)/.configured: .venv/.package
	test -f $(BUILD)/CMakeCache.txt || { rm .venv/.package && $(MAKE) .venv/.package; }
	cmake -S . -B $(BUILD) -DREMATE_BUILD_TESTS=ON --log-level=WARNING
	@touch $@
