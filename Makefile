# Each target sets up .venv for itself.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/has-package
	$(BIN)/perdure demo

test: .venv/has-dev
	$(BIN)/pytest -n auto --dist worksteal

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-package: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e .
	touch $@

# Most of the extras' files are never imported, so compiling them all would only cost time.
.venv/has-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile -e ".[dev]"
	touch $@ .venv/has-package
