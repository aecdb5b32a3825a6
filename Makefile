PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test lint install stubs smoke

demo: $(VENV)/.product
	$(VENV)/bin/rayvec demo

test: $(VENV)/.development
	$(VENV)/bin/python -m pytest --numprocesses 2 --dist loadgroup

lint: $(VENV)/.development
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache --no-logo

stubs: $(VENV)/.development
	$(VENV)/bin/python -m rayvec.api > pipeline/rayvec/__init__.pyi

install: $(VENV)/.development

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.product: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.development: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.product
