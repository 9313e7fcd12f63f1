# Every target sets up .venv first, and needs only Python 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: lab test soak lint bench

lab: .venv/has-lab
	$(BIN)/python -m jupyterlab $(if $(filter 0,$(shell id -u)),--allow-root) $(ARGS) notebooks/getting_started.ipynb

test: .venv/has-dev
	$(BIN)/python -m pytest -n 2 $(ARGS)

soak: .venv/has-dev
	PYTHONPATH=tests $(BIN)/python -m simulation.soak $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

# One stamp per extra, so that an extra is installed again only when the dependencies may have changed.
.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --disable-pip-version-check --editable '.[$*]'
	@touch $@
