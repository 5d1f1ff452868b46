# Each target sets up its own environment.
PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv-oldest
# Packages are installed uncompiled, so Python must be free to cache the modules that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-oldest lint reference

demo: .venv/has-package
	$(BIN)/perdure demo

test: .venv/has-dev
	$(BIN)/pytest -n auto --dist worksteal

test-oldest: $(OLDEST)/has-dev
	$(OLDEST)/bin/pytest -n auto --dist worksteal

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

reference: .venv/has-dev
	$(BIN)/python docs/write_reference.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-package: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e ".[research]"
	touch $@

.venv/has-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile -e ".[dev]"
	touch $@ .venv/has-package

# Every `name>=version` in pyproject.toml is held at that version.
$(OLDEST)/has-dev: pyproject.toml
	$(PYTHON) -m venv --clear $(OLDEST)
	grep -oE '"[a-zA-Z_-]+(\[[a-z]+\])?>=[0-9.]+' pyproject.toml \
		| sed -E 's/"//; s/\[.*\]//; s/>=/==/' >$(OLDEST)/bounds.txt
	$(OLDEST)/bin/pip install --quiet --no-compile -c $(OLDEST)/bounds.txt -e ".[dev]"
	touch $@
