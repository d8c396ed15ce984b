PYTHON ?= python3
VENV ?= .venv
# The version that the tests are run with. Any torch that brings Triton 3.6 to 3.9 works.
TORCH ?= torch==2.13.0
# Most tests wait for processes to start, so this pays even on two cores.
JOBS ?= 3
EXTRAS ?= dev
MARKS ?= not slow
LANGUAGES := cutile helion tilelang
HELION_BENCHMARK := tests/benchmarks/test_helion.py

.PHONY: demo test test-all test-inductor test-languages $(LANGUAGES:%=test-%) test-helion-benchmark lint install

demo: install
	$(VENV)/bin/tunepool demo

test: install
	$(VENV)/bin/pytest --numprocesses $(JOBS) --dist worksteal -m '$(MARKS)' \
		--ignore tests/languages --ignore $(HELION_BENCHMARK)

test-all:
	$(MAKE) test MARKS=
	$(MAKE) test MARKS=alone JOBS=0
	$(MAKE) test-inductor
	$(MAKE) test-languages

# Inductor's kernels call Triton's own, which are interpreted only if the variable is set before Triton is imported.
test-inductor: install
	TRITON_INTERPRET=1 $(VENV)/bin/pytest tests/system/test_inductor.py

# Each language has a process of its own, since they are slow to import.
test-languages:
	$(MAKE) --jobs $(JOBS) --output-sync EXTRAS=dev,cutile,helion,tilelang test-helion-benchmark $(LANGUAGES:%=test-%)
$(LANGUAGES:%=test-%): test-%: install
	$(VENV)/bin/pytest tests/languages/test_$*.py
test-helion-benchmark: install
	$(VENV)/bin/pytest $(HELION_BENCHMARK)

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# A strict editable install links each file, so it is repeated when the folders' contents change.
install: $(VENV)/.installed-$(EXTRAS)
$(VENV)/.installed-$(EXTRAS): pyproject.toml $(shell find protocol runtime tuner worker -type d -not -name __pycache__)
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet $(PIPFLAGS) '$(TORCH)' --editable '.[$(EXTRAS)]' --config-settings editable_mode=strict
	touch $@
