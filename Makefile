# `make demo` and `make test` need only a C++20 compiler and Python; the rest goes into .venv.
# Options for CMake are remembered until `make clean`, as in
#   make build CMAKE_ARGS="-DNG_CUDA_ARCHITECTURES=90a -DNG_WERROR=ON"

PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
BUILD := build/dev
BIN := .venv/bin
# vLLM pins its own torch, so it has its own environment.
VLLM := .venv-vllm
PIP = $(BIN)/python -m pip --disable-pip-version-check
export PATH := $(CURDIR)/$(BIN):$(PATH)

CONFIGURE = $(BIN)/cmake -S . -B $(BUILD) -G Ninja --log-level=NOTICE -DNG_TORCH=ON \
	-DNG_IN_PLACE=ON -DNG_SM120_MODEL=ON \
	-DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python" $(CMAKE_ARGS)
COMPILE = $(BIN)/cmake --build $(BUILD) -j $(JOBS) --target
# The Python half of the package, in place. `build` puts the libraries beside it.
INSTALL = $(PIP) install --no-compile --no-build-isolation -C wheel.cmake=false \
	-C wheel.py-api=py3 -C editable.mode=inplace -e

NATIVE_SOURCES = $(shell find $(wildcard include src tests examples tools) \
	-name '*.[ch]' -o -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test test-cpp test-package test-sanitized test-python test-vllm sanitize-gpu build lint tidy format wheel clean
.NOTPARALLEL:

demo: build
	$(BIN)/narrowgemm demo

test: test-cpp test-package test-python

test-cpp: .venv/.installed
	$(CONFIGURE) -DNG_TESTS=ON
	$(COMPILE) narrowgemm_tests
	$(BUILD)/narrowgemm_tests --gtest_brief=1

test-package: build
	.ci/check_package $(BUILD)

# The C++ tests of a CPU-only build, under AddressSanitizer and UndefinedBehaviorSanitizer.
SANITIZE := -Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
test-sanitized: .venv/.tools
	$(BIN)/cmake -S . -B build/sanitized -G Ninja --log-level=NOTICE -DNG_CUDA=OFF -DNG_TESTS=ON \
		-DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS="$(SANITIZE)" -DCMAKE_CXX_FLAGS="$(SANITIZE)"
	$(BIN)/cmake --build build/sanitized -j $(JOBS) --target narrowgemm_tests
	build/sanitized/narrowgemm_tests --gtest_brief=1

test-python: build
	$(BIN)/python -m pytest $(PYTEST_ARGS)

# vLLM's real layers, and real servers on the CPU.
test-vllm: build $(VLLM)/.installed
	$(VLLM)/bin/python -m pytest tests/test_engines.py tests/servers -k vllm $(PYTEST_ARGS)

# Every GPU kernel variant under memcheck, racecheck and synccheck. It needs compute-sanitizer.
sanitize-gpu: build
	$(BIN)/python tests/sanitize_gpu.py $(SANITIZE_ARGS)

build: .venv/.installed
	$(CONFIGURE)
	$(COMPILE) narrowgemm_torch

lint: .venv/.lint
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

# The static analyser is slow on torch's headers and on GoogleTest's, so it sees the core alone.
TIDY = xargs -n 1 -P $(JOBS) $(BIN)/clang-tidy -p $(BUILD) --quiet
tidy: .venv/.lint
	$(CONFIGURE)
	find src -name '*.cpp' -not -path 'src/torch/*' | $(TIDY)
	find src/torch -name '*.cpp' | $(TIDY) --checks='-clang-analyzer-*'

format: .venv/.lint
	@$(BIN)/clang-format -i $(NATIVE_SOURCES)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

# build/wheel is kept, so the next wheel compiles only what has changed. auditwheel tags the wheel
# with the glibc that it needs; libtorch_cpu comes from the user's torch.
WHEEL_ARCHITECTURES ?= 80 89 90a 100 120 120a 121a
wheel: .venv/.wheel
	rm -f build/untagged/*.whl dist/*.whl
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(PIP) wheel -v --no-build-isolation --no-deps \
		-w build/untagged . -C build-dir=build/wheel -C cmake.define.NG_CUDA=ON \
		-C cmake.define.NG_CUDA_ARCHITECTURES="$(WHEEL_ARCHITECTURES)" \
		-C cmake.define.CMAKE_CUDA_FLAGS=-Xfatbin=-compress-all
	$(BIN)/auditwheel repair --exclude libtorch_cpu.so -w dist build/untagged/*.whl

clean:
	rm -rf build dist python/narrowgemm/*.so

$(BIN)/python:
	$(PYTHON) -m venv .venv

# All that the targets without PyTorch need.
.venv/.tools: | $(BIN)/python
	$(PIP) install "pip>=23.1" "scikit-build-core>=1.2" "cmake>=3.25" ninja
	touch $@

.venv/.installed: pyproject.toml | .venv/.tools
	$(INSTALL) ".[test]"
	touch $@

$(VLLM)/.installed: BIN := $(VLLM)/bin
$(VLLM)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VLLM)
	$(PIP) install "pip>=23.1" "scikit-build-core>=1.2"
	$(INSTALL) ".[test-vllm]"
	touch $@

.venv/.lint .venv/.wheel: .venv/.%: .venv/.installed
	$(INSTALL) ".[$*]"
	touch $@
