PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow lint generate benchmark

demo: $(VENV)/installed
	$(BIN)/daskdep demo

# Two test processes with several BLAS threads each would oversubscribe a small machine.
test: lint
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

test-slow: $(VENV)/installed-test
	$(BIN)/pytest -q -m slow

lint: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes the two files that are derived from the methods' signatures and docstrings.
generate: $(VENV)/installed-test
	$(BIN)/daskdep methods --reference > docs/reference.md
	$(BIN)/python -m daskdep.cli.stub > daskdep/__init__.pyi
	$(BIN)/ruff format --quiet daskdep/__init__.pyi

# These two variables would pin OpenBLAS to slower kernels, for daskdep and the other libraries.
benchmark: $(VENV)/installed-peers
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(CASES)

$(VENV)/installed: pyproject.toml .python-version
	$(PYTHON) -m venv --clear $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/installed-%: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --editable ".[files]" --group $*
	touch $@
