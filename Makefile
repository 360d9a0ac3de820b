PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: train test test-peers lint bench
.NOTPARALLEL:  # The targets share one environment.

train: $(VENV)/has-examples
	$(BIN)/python train.py

test: $(VENV)/has-test
	$(BIN)/python -m pytest -n 2

test-peers: $(VENV)/has-test $(VENV)/has-peers
	$(BIN)/python -m pytest -n 2 tests/peers

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/has-bench
	$(BIN)/python -m bench
	$(BIN)/python -m bench.overhead

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# has-NAME records that the extra NAME is installed.
$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@
