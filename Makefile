PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
QUARTO ?= .quarto-env
WITH_QUARTO := $(if $(shell command -v quarto),,micromamba run -p $(abspath $(QUARTO)))
export PATH := $(BIN):$(PATH)

.PHONY: gpu-check llama demo test lint exported notebooks pytest export outputs docs dist test-versions test-oldest test-newest

demo: $(VENV)/.installed
	$(BIN)/fastlm demo

test: lint exported notebooks pytest

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check nbs tests benchmarks tools stubs
	$(BIN)/mypy

exported: $(VENV)/.dev
	$(BIN)/python tools/check_export.py

notebooks: $(VENV)/.dev
	FASTLM_QUICK=1 OMP_NUM_THREADS=1 $(BIN)/nbdev-test --n-workers 2

pytest: $(VENV)/.dev llama
	$(BIN)/pytest -n 2 -q

# The GGUF tests run against llama.cpp, and skip without it.
llama:
	@command -v llama-server >/dev/null || test -e .llama-env/bin/llama-server || \
		{ command -v micromamba >/dev/null && micromamba create -y -q -p $(abspath .llama-env) -c conda-forge 'llama.cpp=*=cpu*'; } || \
		echo "No llama.cpp, and micromamba could not fetch it: the tests against it will skip."

gpu-check: $(VENV)/.dev
	$(BIN)/python tools/gpu_check.py

export: $(VENV)/.dev
	$(BIN)/ruff format -q nbs tests benchmarks tools stubs
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

# Runs the notebooks in NBS at full size and stores their outputs.
NBS ?= $(wildcard nbs/*.ipynb nbs/*/*.ipynb)
outputs: $(VENV)/.dev
	$(BIN)/python tools/save_outputs.py $(NBS)
	$(BIN)/nbdev-clean

docs: $(VENV)/.dev $(if $(WITH_QUARTO),$(QUARTO))
	$(WITH_QUARTO) $(BIN)/nbdev-readme
	$(WITH_QUARTO) $(BIN)/nbdev-docs --n-workers 0

dist: $(VENV)/.dev
	$(BIN)/python -m build

test-versions: test-oldest test-newest

# Users' dependencies at their declared lower bounds, and the tools that test them at any version that fits.
test-oldest: $(VENV)/.dev llama
	$(BIN)/uv venv -q --clear --python $(PYTHON) .venv-oldest
	$(BIN)/uv pip compile -q pyproject.toml --python .venv-oldest --resolution lowest-direct --no-deps \
		$(addprefix --extra ,lora gguf quantize schema parquet) -o .venv-oldest/lowest.txt
	$(BIN)/uv pip install -q --python .venv-oldest -e '.[test]' -c .venv-oldest/lowest.txt
	.venv-oldest/bin/pytest -n 2 -q

test-newest:
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install -q --upgrade --upgrade-strategy eager -e '.[test]'
	.venv-newest/bin/pytest -n 2 -q

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[dev]'
	touch $@ $(VENV)/.installed

$(QUARTO):
	micromamba create -y -q -p $(abspath $@) -c conda-forge quarto
