# Every target sets up a virtual environment first, and needs only Python 3.11 or later.
# Another Python takes another folder: make test PYTHON=python3.13 VENV=.venv-3.13
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: lab test soak lint bench

lab: $(VENV)/has-lab
	$(BIN)/python -m jupyterlab $(if $(filter 0,$(shell id -u)),--allow-root) $(ARGS) notebooks/getting_started.ipynb

test: $(VENV)/has-dev
	$(BIN)/python -m pytest -n 2 $(ARGS)

soak: $(VENV)/has-dev
	PYTHONPATH=tests $(BIN)/python -m simulation.soak $(ARGS)

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --platform linux
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

# One stamp per extra, so that an extra is installed again only when the dependencies may have changed.
$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --disable-pip-version-check --editable '.[$*]'
	@touch $@
