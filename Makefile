# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/.installed
	$(BIN)/sbmtl evaluate --data=digits --model=fast --episodes=100 --out=runs/demo
	@echo "Open runs/demo/report.html"

test: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist=loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed $(VENV)/.dev: setup.cfg
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.$(if $(filter %.dev,$@),[dev])'
	touch $@
