PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint speech

demo: .venv/.core
	$(BIN)/python examples/demo.py

test: lint speech
	$(BIN)/pytest --numprocesses 2
	$(BIN)/python tests/check_install.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests speak their own audio.
speech:
	command -v espeak-ng || { apt-get update --quiet && apt-get install --quiet --yes espeak-ng; } || \
		{ echo "The tests need espeak-ng. Install it with your package manager."; exit 1; }

.venv/.core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: .venv/.core
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
