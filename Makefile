# Each target makes the environment that it needs, and makes it again when pyproject.toml changes.
PYTHON ?= python3
JAX_PYTHON ?= python3.12

BIN := .venv/bin
INSTALL := -m pip install --quiet --disable-pip-version-check

.PHONY: demo test lint bench

# `make demo TEXT=path` trains on your own file, and ENCODING=name reads one that is not UTF-8.
demo: .venv/examples.stamp
	@$(BIN)/python examples/char_lstm.py $(if $(ENCODING),--encoding "$$ENCODING") $(if $(TEXT),-- "$$TEXT")

test: .venv/dev.stamp
	$(BIN)/python -m pytest -n 2

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv-bench/installed.stamp .venv-jax/installed.stamp
	.venv-bench/bin/python tests/benchmarks/compare.py recurrent --jax-python .venv-jax/bin/python
	.venv-bench/bin/python tests/benchmarks/compare.py eager --jax-python .venv-jax/bin/python

# The stem names an extra, so that the demo does not wait for the development tools.
.venv/%.stamp: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) --editable ".[$*]"
	@touch $@

.venv-bench/installed.stamp: pyproject.toml
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python $(INSTALL) --editable . torch==2.13.0 autograd
	@touch $@

# The newest JAX needs a later Python than funcgrad does.
.venv-jax/installed.stamp:
	$(JAX_PYTHON) -m venv .venv-jax
	.venv-jax/bin/python $(INSTALL) --upgrade jax
	@touch $@
