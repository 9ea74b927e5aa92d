# make demo [DATA=file]                  the whole path
# make train engine serve score          its steps, singly
# make test, make lint, make bench

PYTHON ?= python3
BUNDLE ?= build/dlrm
URL ?= localhost:8000
OUT ?= build/scores.csv

BIN := .venv/bin
SYNTHETIC := build/synthetic.tsv
LOG := $(or $(DATA),$(SYNTHETIC))
NATIVE := $(shell find plugin tests -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' -o -name '*.h')
# With a GPU, the demo also needs PyTorch to run on it.
comma := ,
DEMO_EXTRAS := demo$(if $(shell command -v nvidia-smi),$(comma)torch)

.PHONY: demo train engine serve score test lint bench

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
	$(BIN)/pytest

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

bench: .venv/dev.installed
	$(BIN)/hotrow bench

$(SYNTHETIC): | .venv/demo.installed
	$(BIN)/python -m hotrow.features.synthetic $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Python sources are used in place; a change to the native ones reinstalls.
.venv/%.installed: pyproject.toml constraints.txt CMakeLists.txt $(filter plugin/%,$(NATIVE)) | $(BIN)/pip
	@echo "Installing into .venv and compiling the plugin; the first time takes several minutes."
	$(BIN)/pip install --constraint constraints.txt --config-settings=build-dir=build/native \
		--editable ".[$(if $(filter dev,$*),dev,$(DEMO_EXTRAS))]"
	$(BIN)/python -m hotrow.serving.triton.installation
	touch $@ .venv/demo.installed
