PYTHON ?= python3
VENV ?= .venv
# For `make smoke`: the newest Python to try, and any command to run the tests under.
NEWEST_PYTHON ?= python3.13
UNDER ?=
# For `make test-hosts`: the command that makes test hosts (see docs/development.md).
HOSTS ?= hosts
# The tests start hundreds of processes, and with this each would compile all our modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-hosts lint install stubs smoke smoke-lowest smoke-newest

demo: $(VENV)/.product
	$(VENV)/bin/rayvec demo

test: $(VENV)/.development
	$(VENV)/bin/python -m pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder -m 'not slow'

test-slow: $(VENV)/.development
	$(VENV)/bin/python -m pytest --numprocesses 2 --dist loadgroup -m slow

test-hosts: $(VENV)/.development
	$(HOSTS) 80 $(VENV)/bin/python -m pytest tests/hosts tests/test_benchmarks.py -k 'test_hosts or spot or two_nodes'

lint: $(VENV)/.development
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache --no-logo

smoke: smoke-lowest smoke-newest

smoke-lowest:
	$(PYTHON) -m venv $(VENV)/lowest
	$(PYTHON) tests/smoke.py --lowest > $(VENV)/lowest/constraints.txt
	$(VENV)/lowest/bin/pip install --quiet --constraint $(VENV)/lowest/constraints.txt .
	$(UNDER) $(VENV)/lowest/bin/python tests/smoke.py

smoke-newest:
	$(NEWEST_PYTHON) -m venv $(VENV)/newest
	$(VENV)/newest/bin/pip install --quiet .
	$(UNDER) $(VENV)/newest/bin/python tests/smoke.py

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
