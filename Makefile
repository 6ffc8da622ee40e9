PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Compiling the CUDA kernels takes minutes, and only a GPU can run them. MOE_OPS_REQUIRE_CUDA=1 compiles them anyway.
ifeq ($(shell command -v nvidia-smi),)
export MOE_OPS_SKIP_CUDA ?= 1
endif
BUILT := $(VENV)/built-$(if $(filter 1,$(MOE_OPS_REQUIRE_CUDA)),required,skip$(MOE_OPS_SKIP_CUDA))

.PHONY: demo test lint install clean

demo: install
	$(BIN)/moe-ops demo $(ARGS)

test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 $(ARGS)

lint: $(VENV)/ready
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(filter-out %.py %.txt,$(shell find csrc -type f))

install: $(BUILT)

clean:
	rm -rf $(VENV)/built-* build dist *.egg-info moe_ops/*.so moe_ops/_build_error.txt

# A CUDA build of torch brings the Triton that it wants. With a CPU build, the tests need one to interpret.
$(VENV)/ready: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -r requirements-dev.txt
	$(BIN)/pip show -q triton 2>/dev/null || $(BIN)/pip install triton==3.6.0
	touch $@

$(BUILT): $(VENV)/ready setup.py pyproject.toml CMakeLists.txt $(shell find csrc -type f)
	rm -f $(VENV)/built-*
	$(BIN)/pip install -e .
	touch $@
