# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint accelerators

demo: $(VENV)/.installed
	$(BIN)/sbmtl evaluate --data=digits --model=fast --episodes=100 --out=runs/demo
	@echo "Open runs/demo/report.html"

test: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist=loadfile

# Compiles the real programs for an H100 and a T4, with no GPU. It downloads about 200 MB.
accelerators: $(VENV)/.dev
	jax=$$($(BIN)/python -c 'import jax; print(jax.__version__)'); \
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/cuda \
		jax-cuda12-pjrt==$$jax jax-cuda12-plugin==$$jax nvidia-cuda-nvcc-cu12
	SBMTL_CUDA_WHEELS=$(abspath $(VENV))/cuda $(BIN)/pytest -q -n 2 tests/accelerators

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed $(VENV)/.dev: setup.cfg
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.$(if $(filter %.dev,$@),[dev])'
	touch $@
