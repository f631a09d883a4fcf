PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
NATIVE = $(shell find csrc -name '*.cpp' -o -name '*.h')

.PHONY: demo test test-all lint format

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

# Idle threads must sleep, or the workers' pools would spin against each other.
test: $(VENV)/.installed
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist worksteal

test-all: $(VENV)/.installed
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist worksteal -m ''

lint: $(VENV)/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/.installed
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/clang-format -i $(NATIVE)

$(VENV)/.installed: pyproject.toml constraints.txt CMakeLists.txt $(NATIVE)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile $$(grep '^torch==' constraints.txt)
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@
