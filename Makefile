PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The versions to install. Empty for the newest.
CONSTRAINTS ?= constraints.txt
# Files or folders of tests, and any options of pytest. Empty for all tests.
TESTS ?=
# For two cores. The third process uses the time in which another waits for its own threads.
JOBS ?= 3
PYTEST := $(BIN)/python -m pytest --numprocesses=$(JOBS) --dist=worksteal -ra

.PHONY: demo test test-jax test-torch test-all test-clusters lint docs benchmark
.PHONY: check-release install constraints

demo: $(VENV)/.has-examples
	$(BIN)/python examples/train_classifier.py --flagfile=examples/demo.cfg

test: $(VENV)/.has-dev
	KERAS_BACKEND=tensorflow $(PYTEST) -m "not cluster" $(TESTS)

test-jax test-torch: test-%: install
	KERAS_BACKEND=$* $(PYTEST) -m "not cluster" $(TESTS)

test-all:
	$(MAKE) --keep-going test test-jax test-torch

test-clusters: install
	status=0; for backend in tensorflow jax torch; do \
		KERAS_BACKEND=$$backend $(BIN)/python -m pytest -m cluster tests/cluster $(TESTS) || status=1; \
	done; exit $$status

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.has-dev
	$(BIN)/mkdocs build --strict

benchmark: $(VENV)/.has-backends
	$(BIN)/python -m benchmarks

check-release:
	.ci/release

install: $(VENV)/.has-dev $(VENV)/.has-backends

# Pins the newest versions. A local version, such as torch's "+cpu", would fit one machine only.
constraints:
	rm -rf .venv-newest
	$(MAKE) install VENV=.venv-newest CONSTRAINTS=
	.venv-newest/bin/pip install --quiet --upgrade setuptools
	echo '# The versions that the Makefile and CI install. `make constraints` writes this.' > constraints.txt
	.venv-newest/bin/pip freeze --all --exclude pip --exclude-editable | sed 's/+.*//' >> constraints.txt
	rm -rf .venv-newest

# Unlike pip's option, the variable also pins the tools that build a package.
$(VENV)/.has-%: pyproject.toml $(CONSTRAINTS)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(if $(CONSTRAINTS),PIP_CONSTRAINT=$(CONSTRAINTS)) $(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
