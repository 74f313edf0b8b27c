PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test lint bench gpu convergence docs
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-examples
	$(VENV)/bin/python examples/digits.py

test: $(VENV)/.has-test
	$(VENV)/bin/python -m pytest -q --quick -m "not slow" -n auto --dist worksteal --maxprocesses 8

lint: $(VENV)/.has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench: $(VENV)/.has-test
	$(VENV)/bin/python benchmarks/steps.py

# Needs an environment with a GPU build of jax and the `test` extra: make gpu PYTHON=...
GPU_STEP_BENCHMARK = $(PYTHON) benchmarks/steps.py --interfaces loop --compiles 1 --no-torch
gpu:
	$(GPU_STEP_BENCHMARK) --trees gpt2 --cases recipe adamw lamb accumulate muon auto
	$(GPU_STEP_BENCHMARK) --trees gpt2 --cases recipe adamw "bfloat16 moments" "int8 moments" --dtypes bfloat16
	$(PYTHON) benchmarks/training.py --loop --compiles 1 --width 4096 --batches 512

convergence: $(VENV)/.has-test
	$(VENV)/bin/python benchmarks/convergence.py --plot docs/convergence.png

docs: $(VENV)/.has-examples
	$(VENV)/bin/python docs/generate.py

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

# Installs one of pyproject.toml's extras.
$(VENV)/.has-%: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install -q -e ".[$*]"
	touch $@
