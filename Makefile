# make demo [DATA=file]                  the whole path
# make train engine serve score          its steps, singly
# make test, make lint, make bench
# make sanitize                         the native host code under Address-, UB- and ThreadSanitizer
# make test-long                        more faults and fuzzing, every model, and every way of installing

PYTHON ?= python3
BUNDLE ?= build/dlrm
URL ?= localhost:8000
OUT ?= build/scores.csv

BIN := .venv/bin
# Most installed modules are never imported, so their bytecode is left to the first import.
PIP_INSTALL := $(BIN)/pip install --no-compile --constraint constraints.txt
SYNTHETIC := build/synthetic.tsv
LOG := $(or $(DATA),$(SYNTHETIC))
NATIVE := $(shell find plugin serving benchmarks tests -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' -o -name '*.h')
# Compile for the GPUs that are present, or for one architecture if there is none. Wheels, which
# `pip install .` builds, are compiled for all.
GPU_ARCHITECTURES := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
	| grep -E '^[0-9]+\.[0-9]$$' | tr -d . | sort -u | paste -sd ';')
CUDAARCHS ?= $(or $(GPU_ARCHITECTURES),80)
# With a GPU, the demo also needs PyTorch to run on it.
comma := ,
DEMO_EXTRAS := demo$(if $(GPU_ARCHITECTURES),$(comma)torch)
# The oldest and the newest TensorRT whose lean runtime is a wheel. Tests load the plugin into each.
LEAN_RUNTIMES := $(addprefix .venv/tensorrt-lean/,10.15.1.29 11.4.0.106)

.PHONY: demo train engine serve score test test-long lint bench native demo-setup dev-setup

demo: demo-setup
	$(BIN)/hotrow demo $(if $(DATA),"$(DATA)")

train: demo-setup $(if $(DATA),,$(SYNTHETIC))
	$(BIN)/hotrow train "$(LOG)" --out "$(BUNDLE)"

engine: demo-setup
	$(BIN)/hotrow engine "$(BUNDLE)"

serve: demo-setup
	$(BIN)/hotrow serve "$(BUNDLE)"

score: demo-setup $(if $(DATA),,$(SYNTHETIC))
	$(BIN)/hotrow score "$(LOG)" --url "$(URL)" --out "$(OUT)"

test: dev-setup $(LEAN_RUNTIMES)
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test-long: dev-setup $(LEAN_RUNTIMES)
	HOTROW_TEST_LONG=1 HOTROW_TEST_FAULTS=20 HOTROW_TEST_EXAMPLES=1000 $(BIN)/pytest

lint: dev-setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

bench: dev-setup
	$(BIN)/hotrow bench

include tests/faults/sanitizers.mk

$(SYNTHETIC): | demo-setup
	$(BIN)/python -m hotrow.features.synthetic $@

# The libraries compile while pip installs the packages.
demo-setup dev-setup: %-setup: .venv/tools.installed
	@$(MAKE) --no-print-directory --jobs 2 native .venv/$*.installed

.venv/tools.installed: constraints.txt
	@echo "Installing into .venv and compiling the plugin. The first time takes a few minutes."
	$(PYTHON) -m venv .venv
	$(PIP_INSTALL) cmake ninja nlohmann-json pyarrow pybind11 scikit-build-core
	touch $@

.venv/tensorrt-lean/%: | .venv/tools.installed
	$(BIN)/pip install --quiet --no-compile --no-deps --only-binary :all: --upgrade --target $@.part \
		tensorrt-lean-cu13-libs==$* tensorrt-lean-cu13-bindings==$*
	mv $@.part $@

# The libraries are installed beside their sources, where the editable package finds them. Ninja
# cannot join the job server of GNU Make before 4.4, so it is not told of it.
native: build/cmake/build.ninja
	@MAKEFLAGS= $(BIN)/cmake --build build/cmake --target install -- --quiet

build/cmake/build.ninja: | .venv/tools.installed
	$(BIN)/cmake -S . -B build/cmake -G Ninja -DCMAKE_BUILD_TYPE=Release \
		-DCMAKE_MAKE_PROGRAM="$(abspath $(BIN)/ninja)" -DPython_EXECUTABLE="$(abspath $(BIN)/python)" \
		-Dpybind11_DIR="$$($(BIN)/python -m pybind11 --cmakedir)" -DCMAKE_INSTALL_MESSAGE=NEVER \
		-DCMAKE_INSTALL_PREFIX="$(CURDIR)/src" -DCMAKE_CUDA_ARCHITECTURES="$(CUDAARCHS)" $(CMAKE_ARGS)

# TorchRec would bring FBGEMM's CUDA build, of 500 MB. The dev extra lists the CPU build instead.
.venv/%.installed: pyproject.toml .venv/tools.installed
	$(PIP_INSTALL) --no-build-isolation --config-settings=wheel.cmake=false \
		--editable ".[$(if $(filter dev,$*),dev,$(DEMO_EXTRAS))]"
	$(if $(filter dev,$*),$(PIP_INSTALL) --no-deps torchrec)
	$(BIN)/python -m hotrow.serving.triton.installation
	$(if $(filter dev,$*),$(BIN)/python -m hotrow.serving.triton.strings_environment)
	touch $@ .venv/demo.installed
