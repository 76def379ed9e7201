# make run [MODEL=...] [ARGS=...]   install and serve; the default model is the demo
# make test, test-full [ARGS=...]   the tests; test-full adds the slow and large ones
# make lint                         style, types and import layers
# make bench [MODEL=...] [ARGS=...] against llama.cpp (RIVAL_PYTHON) and ik_llama.cpp (IK_BENCH)

VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check -c constraints.txt
NATIVE := $(shell find native -type f)

NEW_ENOUGH := import sys; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$python -c '$(NEW_ENOUGH)' 2>/dev/null && echo $$python && break; done)

RIVAL_VENV := build/rival
RIVAL_PYTHON ?= $(RIVAL_VENV)/bin/python

# A leading ~ is expanded here, because the quotes that protect spaces keep the shell from it.
MODEL_PATH = $(if $(filter ~/%,$(firstword $(MODEL))),$(subst ~/,$(HOME)/,$(MODEL)),$(MODEL))

# Names one extra's packages. Installing ".[extra]" would compile the kernels again.
extra = $$($(BIN)/python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb")); \
	print(*project["project"]["optional-dependencies"]["$(1)"])')

.PHONY: run install test test-full lint bench
.NOTPARALLEL:

run: install
	$(BIN)/pintpot serve -m "$(or $(MODEL_PATH),demo)" $(ARGS)

install: $(VENV)/.installed

test: install $(VENV)/.dev $(VENV)/.oracles
	$(BIN)/pytest $(ARGS)

test-full: install $(VENV)/.dev $(VENV)/.oracles
	$(BIN)/pytest -m '' $(ARGS)

lint: install $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run -Werror $(filter %.cpp %.cc %.h %.hpp,$(NATIVE))

bench: install $(if $(filter $(RIVAL_VENV)/%,$(RIVAL_PYTHON)),$(RIVAL_VENV)/.installed)
	$(BIN)/python -m benchmarks --rival-python "$(RIVAL_PYTHON)" \
		$(if $(MODEL),-m "$(MODEL_PATH)") $(ARGS)

$(VENV)/.created:
	@"$(PYTHON)" -c '$(NEW_ENOUGH)' 2>/dev/null || { \
		echo "pintpot needs Python 3.11 or newer. Install it, or name it: make PYTHON=/path/to/python"; \
		exit 1; }
	@"$(PYTHON)" -m venv $(VENV) || { \
		echo "Python cannot make a virtual environment. On Debian or Ubuntu, install python3-venv."; \
		exit 1; }
	@touch $@

$(VENV)/.installed: $(VENV)/.created pyproject.toml constraints.txt $(NATIVE)
	@command -v $(firstword $(CXX)) >/dev/null || { \
		echo "pintpot needs a C++ compiler, and $(CXX) was not found. Install g++, or name one: make CXX=clang++"; \
		exit 1; }
	@test -f "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" || { \
		echo "pintpot needs Python's C headers. On Debian or Ubuntu, install python3-dev."; \
		exit 1; }
	$(INSTALL) -e .
	@touch $@

$(VENV)/.dev $(VENV)/.oracles: $(VENV)/.%: $(VENV)/.created pyproject.toml constraints.txt
	$(INSTALL) $(call extra,$*)
	@touch $@

$(RIVAL_VENV)/.installed: | $(VENV)/.created
	@echo "Compiling llama.cpp for this CPU. This takes some minutes, once."
	$(BIN)/python -m venv $(RIVAL_VENV)
	$(RIVAL_VENV)/bin/python -m pip install --no-binary llama-cpp-python llama-cpp-python
	@touch $@
