BIN := .venv/bin
# The package supports this Python version. The tests and benchmarks require the version in .python-version.
LATEST_PYTHON := 3.15

.PHONY: demo test test-install lint generated bench FORCE

demo: FALLBACK_PYTHON := $(if $(filter-out demo,$(MAKECMDGOALS)),,$(LATEST_PYTHON))
demo: .venv/installed
	$(BIN)/tsvr compare examples/houses.csv

test: .venv/installed-dev
	$(BIN)/pytest -q -n auto

test-install:
	.ci/test-install $(LATEST_PYTHON)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Regenerate completions/ and docs/commands.md from the command-line definition.
generated: .venv/installed-dev
	TSVR_REGENERATE=1 $(BIN)/pytest -q tests/test_project.py -k current

bench: .venv/installed-bench
	$(BIN)/python benchmarks/run.py $(DATA) $(SECTIONS)

# The recipe always runs, but the modification time changes only if it recreates .venv.
.venv/pyvenv.cfg: FORCE
	@.ci/create-venv $(FALLBACK_PYTHON)

.venv/installed: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-%: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
