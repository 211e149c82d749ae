PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test drills lint

install: $(INSTALLED)

# Torch goes first, so that nothing else pulls in another build of it.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	rm -rf runs/demo
	$(BIN)/python jobs/demo_data.py runs/demo
	$(BIN)/python jobs/train.py runs/demo/train.yaml --validation runs/demo/validation.yaml --storage runs/demo --name run

test: $(INSTALLED)
	$(BIN)/pytest -m 'not drill'

drills: $(INSTALLED)
	$(BIN)/pytest -m drill

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
