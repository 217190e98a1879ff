# The version in .python-version if it is installed, otherwise the default one. The lookup runs outside the
# checkout, where pyenv would fail on a version that it does not have.
PYTHON ?= $(shell cd / && for name in python$$(cat "$(CURDIR)/.python-version") python3; do \
	$$name -c 'import sys; print(sys.executable)' 2>/dev/null && break; done)
# PyPI's torch for Linux is a CUDA build. For a CPU one: make test PIP_FLAGS='--extra-index-url https://download.pytorch.org/whl/cpu'
PIP_FLAGS ?=
INSTALL = .venv/bin/pip install --quiet --disable-pip-version-check $(PIP_FLAGS) -c constraints.txt

# For `test-gpu` and `bench`: an interpreter that has the dependencies already, as in `INTERPRETER=python3`.
# It runs the checkout in place of .venv, and nothing is installed.
INTERPRETER =
RUN_PYTHON = PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(or $(INTERPRETER),.venv/bin/python)

.PHONY: demo test test-all test-gpu lint docs bench

demo: .venv/installed-base  ## Train a small masked LM on two ranks
	.venv/bin/lit-seq train trainer.accelerator=cpu trainer.devices=2 resume=null

test: lint  ## Everything that CI runs
	.venv/bin/pytest -n 2 --dist worksteal

test-all: lint  ## The long matrices too
	.venv/bin/pytest -n 2 --dist worksteal -m ''

# Only the files with CUDA tests are collected, because others import optional packages.
test-gpu: $(if $(INTERPRETER),,.venv/installed-test)  ## The tests marked `cuda`
	$(RUN_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("test-gpu needs a CUDA device.")'
	$(RUN_PYTHON) -m pytest -m cuda $$(grep -rlF --include='test_*.py' mark.cuda tests)

lint: .venv/installed-test
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy -n 2
	.venv/bin/lint-imports

docs: .venv/installed-docs  ## Build the manual and the API reference in build/site
	rm -rf build/pages && mkdir -p build/pages && cp -r README.md CHANGELOG.md docs examples build/pages
	.venv/bin/zensical build --clean --strict

# Every suite but ONLY=gpu needs LIT_SEQ_CORPORA.
bench: $(if $(INTERPRETER),,.venv/installed-bench)  ## Time each stage beside its baselines
	$(if $(INTERPRETER),,$(INSTALL) --no-deps -r benchmarks/baselines.txt)
	$(RUN_PYTHON) -m benchmarks $(ONLY)

# All targets share one environment, and each adds the extra that it needs.
.venv/installed-%: pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(INSTALL) -e '.$(if $(filter-out base,$*),[$*])'
	touch $@

.venv/pyvenv.cfg: .python-version
	"$(PYTHON)" -m venv --clear .venv
