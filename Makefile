PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test unit lint

run: $(VENV)/installed
	$(BIN)/preflight $(ARGS)

test: $(VENV)/installed
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

unit: $(VENV)/installed
	$(BIN)/python -m pytest tests/unit $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The tests ask the real libnccl which interface it picks. A CUDA build of torch brings its own, which must stay.
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	ls $(VENV)/lib/*/site-packages/nvidia/nccl/lib/libnccl.so.2 >/dev/null 2>&1 \
		|| $(BIN)/pip install --quiet --no-deps nvidia-nccl-cu12
	touch $@
