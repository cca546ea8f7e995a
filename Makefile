# Each target builds .venv/ when it is missing. PYTHON=... names an interpreter that has
# Detectron2 already, and nothing is then installed.

ifndef PYTHON
PYTHON := .venv/bin/python
READY := .venv/.ready
endif

.PHONY: demo test lint setup

demo: $(READY)
	$(PYTHON) -m svdfsod demo --output output/demo

test: $(READY)
	$(PYTHON) -m pytest

lint: $(READY)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

setup: $(READY)

.venv/.ready: environment.yml pyproject.toml
	python3 tools/create_env.py
	touch $@
