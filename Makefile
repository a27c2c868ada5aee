PYTHON ?= python3
BIN := .venv/bin
# Modules are compiled when first imported, and only once: the tests start hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/pip install --quiet --no-compile
OLDEST_VENV ?= .venv-oldest

.PHONY: demo test test-oldest test-gpu test-gpu-short walk lint

demo: .venv/installed
	$(BIN)/python examples/demo.py

# On CPU ranks, and so the same on every host.
test: lint
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -n 2 --dist loadfile --ranks-device=cpu

# The same tests on the oldest versions that pyproject.toml allows.
test-oldest:
	test -x "$(OLDEST_VENV)/bin/pip" || $(PYTHON) -m venv "$(OLDEST_VENV)"
	"$(OLDEST_VENV)/bin/pip" install --quiet --no-compile --requirement requirements-oldest.txt --editable .
	CUDA_VISIBLE_DEVICES= "$(OLDEST_VENV)/bin/pytest" -n 2 --dist loadfile --ranks-device=cpu $(ARGS)

# These install nothing if you name an interpreter that has the packages: GPU_PYTHON=python3.
test-gpu test-gpu-short: $(if $(GPU_PYTHON),,.venv/installed-dev)
	$(or $(GPU_PYTHON),$(BIN)/python) benchmarks/gpu_report.py $(if $(findstring short,$@),--short) $(ARGS)

# Every causal language model of transformers, on every axis. `make test` has a sample.
walk: .venv/installed-dev
	PYTHONPATH=tests CUDA_VISIBLE_DEVICES= $(BIN)/python -m support.walk $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) --constraint requirements-dev.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(INSTALL) --requirement requirements-dev.txt
	touch $@
