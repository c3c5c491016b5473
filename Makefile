# Each target makes the environment that it needs, and makes it again when pyproject.toml changes.
PYTHON ?= python3
JAX_PYTHON ?= python3.12
PLATFORMS ?= .platforms

BIN := .venv/bin
INSTALL := -m pip install --quiet --disable-pip-version-check
BENCH := .venv-bench/bin/python tests/benchmarks
SPARSE := .venv-sparse/bin/python tests/benchmarks/sparse.py
WITH_JAX := --jax-python .venv-jax/bin/python

.PHONY: demo test test-quick test-arm test-windows test-gpu test-libraries lint docs bench

# `make demo TEXT=path` trains on your own file, and ENCODING=name reads one that is not UTF-8.
# CHECKPOINT=run.safetensors saves the run as it goes, and RESUME=1 carries on from there.
demo: .venv/examples.stamp
	@$(BIN)/python examples/char_lstm.py $(if $(ENCODING),--encoding "$$ENCODING") \
		$(if $(CHECKPOINT),--checkpoint "$$CHECKPOINT") $(if $(RESUME),--resume) $(if $(TEXT),-- "$$TEXT")

test: .venv/dev.stamp
	$(BIN)/python -m pytest -n 2

test-quick: .venv/dev.stamp
	$(BIN)/python -m pytest -n 2 --quick

# Under qemu and Wine. TESTS="..." gives pytest its arguments, and PLATFORMS=folder moves the environments.
test-arm test-windows: test-%: $(PLATFORMS)/%/python
	PYTHONPATH="$(CURDIR)" $< tests/platforms/smoke.py
	PYTHONPATH="$(CURDIR)" $< -m pytest $(PLUGINS) $(TESTS)

test-windows: PLUGINS = -p tests.platforms.wine

test-gpu: .venv-gpu/installed.stamp
	.venv-gpu/bin/python -m pytest tests/devices -k cupy -rs
	.venv-gpu/bin/python tests/benchmarks/gpu.py

test-libraries: .venv-libraries/installed.stamp
	.venv-libraries/bin/python tests/libraries/score.py tests/libraries/third_party.py
	.venv-libraries/bin/python tests/libraries/score.py tests/libraries/more_third_party.py

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/docs.stamp
	$(BIN)/mkdocs build --strict

bench: export FUNCGRAD_CACHE_DIR =
bench: .venv-bench/installed.stamp .venv-jax/installed.stamp .venv-sparse/installed.stamp
	$(BENCH)/compare.py recurrent $(WITH_JAX)
	$(BENCH)/compare.py recurrent --sizes 197,1,13,29 101,31,61,127 47,67,251,509 $(WITH_JAX)
	JIT_CELLS=1 $(BENCH)/compare.py recurrent $(WITH_JAX)
	$(BENCH)/compare.py eager
	$(BENCH)/compare.py jit --torch-compile $(WITH_JAX)
	$(BENCH)/compare.py jit --workloads tests/benchmarks/more_workloads.py $(WITH_JAX)
	$(BENCH)/compare.py jit --workloads tests/benchmarks/research.py $(WITH_JAX)
	$(BENCH)/compare.py jit --workloads tests/benchmarks/more_research.py $(WITH_JAX)
	$(BENCH)/compare.py jit --workloads tests/benchmarks/sampling_workloads.py $(WITH_JAX)
	$(BENCH)/compare.py jit --workloads tests/benchmarks/further_research.py $(WITH_JAX)
	$(BENCH)/compare.py eager --workloads tests/benchmarks/eager_workloads.py
	$(BENCH)/loops.py
	$(BENCH)/odes.py $(WITH_JAX)
	$(BENCH)/sparse_solve.py
	$(SPARSE)
	$(SPARSE) --problems tests/benchmarks/more_sparse_problems.py
	$(BENCH)/processes.py
	$(BENCH)/bounds.py
	$(BENCH)/kalman_in_c.py
	$(BENCH)/scale.py
	$(BENCH)/cluster.py
	$(BENCH)/costs.py $(WITH_JAX)
	$(BENCH)/training.py

# The stem names an extra, so that the demo does not wait for the development tools.
.venv/%.stamp: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) --editable ".[$*]"
	@touch $@

$(PLATFORMS)/%/python: tests/platforms/%.sh pyproject.toml
	PYTHON=$(PYTHON) $< $(@D)

.venv-bench/installed.stamp: pyproject.toml
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python $(INSTALL) --editable ".[distributed,examples]" torch==2.13.0 autograd casadi numba
	@touch $@

# CuPy and PyTorch must match the machine's CUDA, so they come from the packages that PYTHON already has.
.venv-gpu/installed.stamp: pyproject.toml
	$(PYTHON) -m venv --system-site-packages .venv-gpu
	.venv-gpu/bin/python $(INSTALL) --editable ".[testing]" pytest scipy
	@touch $@

# The newest JAX needs a later Python than funcgrad does.
.venv-jax/installed.stamp:
	$(JAX_PYTHON) -m venv .venv-jax
	.venv-jax/bin/python $(INSTALL) --upgrade jax diffrax
	@touch $@

# asdex does not import with the newest JAX.
.venv-sparse/installed.stamp: pyproject.toml
	$(JAX_PYTHON) -m venv .venv-sparse
	.venv-sparse/bin/python $(INSTALL) --editable ".[scipy]" casadi asdex "jax==0.11.*"
	@touch $@

.venv-libraries/installed.stamp: pyproject.toml tests/libraries/requirements.txt
	$(PYTHON) -m venv .venv-libraries
	.venv-libraries/bin/python $(INSTALL) --editable . --requirement tests/libraries/requirements.txt
	@touch $@
