PYTHON ?= python3
VENV ?= .venv
# The version that the tests are run with. Any torch that brings Triton 3.6 to 3.9 works.
TORCH ?= torch==2.13.0
# Most tests wait for processes to start, so this pays even on two cores.
JOBS ?= 3
EXTRAS ?= dev
MARKS ?= not slow
LANGUAGES := cutile helion tilelang

.PHONY: demo test test-all test-languages $(LANGUAGES:%=test-%) lint install

demo: install
	$(VENV)/bin/tunepool demo

test: install
	$(VENV)/bin/pytest --numprocesses $(JOBS) --dist worksteal --ignore tests/languages -m '$(MARKS)'

test-all:
	$(MAKE) test MARKS=
	$(MAKE) test MARKS=alone JOBS=0
	$(MAKE) test-languages

# A process for each, since they are slow to import.
test-languages:
	$(MAKE) --jobs $(JOBS) --output-sync EXTRAS=dev,cutile,helion,tilelang $(LANGUAGES:%=test-%)
$(LANGUAGES:%=test-%): test-%: install
	$(VENV)/bin/pytest tests/languages/test_$*.py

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
