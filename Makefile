PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
# Other users cannot write our bytecode, and would compile it anew for each command.
COMPILE := $(BIN)/python -m compileall -q service

.PHONY: run test test-slow test-kubernetes lint docs pins

# Flags for `gpuledger up` go in ARGS: make run ARGS="--simulate 2"
run: $(VENV)/.product
	@$(COMPILE)
	$(BIN)/gpuledger up $(ARGS)

test: $(VENV)/.dev
	scripts/install-postgres
	@$(COMPILE)
	$(BIN)/pytest --numprocesses 3 --dist loadfile -m "not slow and not kubernetes" $(ARGS)

test-slow: $(VENV)/.dev
	scripts/install-postgres
	scripts/install-slow-tools
	@$(COMPILE)
	$(BIN)/pytest --numprocesses 3 --dist loadfile -m slow $(ARGS)

test-kubernetes: $(VENV)/.dev
	scripts/install-kubernetes
	@$(COMPILE)
	harness/kubernetes/sandbox $(BIN)/pytest -m kubernetes tests/kubernetes $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Write the reference pages that are made from the code.
docs: $(VENV)/.product
	$(BIN)/python scripts/generate_docs.py

# Pin the newest versions that pyproject.toml allows.
pins:
	rm -rf $(VENV) && $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip freeze --exclude-editable > constraints.txt

# An older pip's script imports `re`, which adds a fifth to the time of `gpuledger run`.
$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) 'pip>=25.2'

$(VENV)/.product: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	@touch $@ $(VENV)/.product
