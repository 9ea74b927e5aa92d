# make demo [DATA=file]                  the whole path
# make train engine serve score          its steps, singly
# make test, make lint, make bench
# make sanitize                         the native host code under Address-, UB- and ThreadSanitizer
# make test-long                        more faults and fuzzing, and every way of installing
# make test-tensorrt                     engines and tensorrt_plan, on a GPU in Triton's image

PYTHON ?= python3
BUNDLE ?= build/dlrm
URL ?= localhost:8000
OUT ?= build/scores.csv

BIN := .venv/bin
SYNTHETIC := build/synthetic.tsv
LOG := $(or $(DATA),$(SYNTHETIC))
NATIVE := $(shell find plugin client tests -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' -o -name '*.h')
# With a GPU, the demo also needs PyTorch to run on it.
comma := ,
DEMO_EXTRAS := demo$(if $(shell command -v nvidia-smi),$(comma)torch)

.PHONY: demo train engine serve score test test-long test-tensorrt lint bench

demo: .venv/demo.installed
	$(BIN)/hotrow demo $(if $(DATA),"$(DATA)")

train: .venv/demo.installed $(if $(DATA),,$(SYNTHETIC))
	$(BIN)/hotrow train "$(LOG)" --out "$(BUNDLE)"

engine: .venv/demo.installed
	$(BIN)/hotrow engine "$(BUNDLE)"

serve: .venv/demo.installed
	$(BIN)/hotrow serve "$(BUNDLE)"

score: .venv/demo.installed $(if $(DATA),,$(SYNTHETIC))
	$(BIN)/hotrow score "$(LOG)" --url "$(URL)" --out "$(OUT)"

test: .venv/dev.installed
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test-long: .venv/dev.installed
	HOTROW_TEST_INSTALL=1 HOTROW_TEST_FAULTS=20 HOTROW_TEST_EXAMPLES=1000 $(BIN)/pytest \
		tests/faults tests/plugin/updates/test_against_a_dictionary.py tests/test_install.py

test-tensorrt: .venv/dev.installed
	HOTROW_TEST_TENSORRT=1 $(BIN)/pytest -m tensorrt

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

bench: .venv/dev.installed
	$(BIN)/hotrow bench

include tests/faults/sanitizers.mk

$(SYNTHETIC): | .venv/demo.installed
	$(BIN)/python -m hotrow.features.synthetic $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Python sources are used in place; a change to the native ones reinstalls.
.venv/%.installed: pyproject.toml constraints.txt CMakeLists.txt $(filter-out tests/%,$(NATIVE)) | $(BIN)/pip
	@echo "Installing into .venv and compiling the plugin; the first time takes several minutes."
	$(BIN)/pip install --constraint constraints.txt --config-settings=build-dir=build/native \
		--editable ".[$(if $(filter dev,$*),dev,$(DEMO_EXTRAS))]"
	$(BIN)/python -m hotrow.serving.triton.installation
	$(if $(filter dev,$*),$(BIN)/python -m hotrow.serving.triton.strings_environment)
	touch $@ .venv/demo.installed
