# make run [MODEL=...] [ARGS=...]   install and serve; the default model is the demo
# make test [ARGS=...]              the quick tests
# make test-sample [ARGS=...]       the slower tests in tests/sample.txt, which CI adds
# make test-full [ARGS=...]         every test, which takes hours
# make lint                         style, types and import layers
# make bench [MODEL=...] [ARGS=...] against llama.cpp (RIVAL_PYTHON) and ik_llama.cpp (IK_BENCH)
# make agent-eval [MODEL=...]       a small agent does checked tasks, against LLAMA_SERVER too
# make test-gpu [ARGS=...]          the tests that need an NVIDIA GPU
# make bench-gpu [ARGS=...]         on the GPU, against llama.cpp's CUDA build (LLAMA_CUDA_BIN)
# make gpu-wheels [WHEELS=...]      download what those two need on a machine with no network
# make wheels [ARGS=...]            pintpot's own wheels for Linux, macOS and Windows, in dist/

VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check -c constraints.txt
NATIVE := $(shell find native -type f)

NEW_ENOUGH := import sys; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$python -c '$(NEW_ENOUGH)' 2>/dev/null && echo $$python && break; done)

# Where there is no glslc, it can be had from conda-forge. PyPI has none from its makers.
CONDA := $(shell command -v micromamba || command -v mamba || command -v conda)
SHADERC := build/shaderc

RIVAL_VENV := build/rival
RIVAL_PYTHON ?= $(RIVAL_VENV)/bin/python

# A leading ~ is expanded here, because the quotes that protect spaces keep the shell from it.
MODEL_PATH = $(if $(filter ~/%,$(firstword $(MODEL))),$(subst ~/,$(HOME)/,$(MODEL)),$(MODEL))

# A test worker that imports torch takes about 1 GiB.
WORKERS := -n auto --maxprocesses 4 --dist worksteal

SAMPLE := $(shell grep '^tests/' tests/sample.txt)
# A whole file is not even imported, since it may import torch.
NOT_SAMPLE := $(foreach test,$(SAMPLE),$(if $(findstring ::,$(test)),--deselect,--ignore)=$(test))

# WSL2 keeps the driver's tools off some PATHs.
NVIDIA_DRIVER := $(wildcard /proc/driver/nvidia/version /usr/lib/wsl/lib/libcuda.so.1)

# Given a folder of wheels, the GPU targets use the machine's own Python and no network.
DEFAULT_WHEELS := build/wheels
WHEELS ?= $(if $(wildcard $(VENV)/.installed),,$(wildcard $(DEFAULT_WHEELS)))
ifeq ($(WHEELS),)
GPU_PYTHON := $(BIN)/python
GPU_NEEDS := install $(VENV)/.gpu
GPU_WORKERS := -n 4
else
GPU_PYTHON = "$(PYTHON)" tools/bare.py "$(WHEELS)"
GPU_WORKERS = $(shell "$(PYTHON)" -c 'import importlib.util as u; u.find_spec("xdist") and print("-n 4")')
endif

.PHONY: run install test test-sample test-full lint bench agent-eval test-gpu bench-gpu gpu-wheels wheels
.NOTPARALLEL:

run: install $(if $(NVIDIA_DRIVER),$(VENV)/.gpu)
	$(BIN)/pintpot serve -m "$(or $(MODEL_PATH),demo)" $(ARGS)

# This compiles only the shaders that have changed, and says so if it has no compiler for them.
install: $(VENV)/.installed $(if $(GLSLC)$(shell command -v glslc),,$(if $(CONDA),$(SHADERC)))
	@PATH="$$PATH:$(CURDIR)/$(SHADERC)/bin" $(BIN)/python tools/building/shaders.py \
		"$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/pintpot/_shaders"

test: install $(VENV)/.dev
	@$(BIN)/pytest $(WORKERS) $(NOT_SAMPLE) $(ARGS)

test-sample: install $(VENV)/.dev $(VENV)/.oracles $(VENV)/.gpu
	@$(BIN)/pytest $(WORKERS) $(SAMPLE) $(ARGS)

test-full: install $(VENV)/.dev $(VENV)/.oracles $(VENV)/.gpu
	$(BIN)/pytest -m '' $(ARGS)

lint: install $(VENV)/.dev $(VENV)/.gpu
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run -Werror $(filter %.cpp %.cc %.h %.hpp,$(NATIVE))

bench: install $(if $(filter $(RIVAL_VENV)/%,$(RIVAL_PYTHON)),$(RIVAL_VENV)/.installed)
	$(BIN)/python -m benchmarks --rival-python "$(RIVAL_PYTHON)" \
		$(if $(MODEL),-m "$(MODEL_PATH)") $(ARGS)

agent-eval: install $(VENV)/.dev
	$(BIN)/python -m benchmarks.agents $(if $(MODEL),-m "$(MODEL_PATH)") $(ARGS)

test-gpu: $(GPU_NEEDS) $(if $(WHEELS),,$(VENV)/.dev)
	$(GPU_PYTHON) -m pytest tests/backends/gpu --gpu $(GPU_WORKERS) $(ARGS)

bench-gpu: $(GPU_NEEDS)
	$(GPU_PYTHON) -m benchmarks.gpu $(if $(MODEL),-m "$(MODEL_PATH)") $(ARGS)

# Both are pure Python, so they suit any machine.
gpu-wheels:
	"$(PYTHON)" -m pip download --disable-pip-version-check -c constraints.txt --no-deps \
		--only-binary :all: -d "$(or $(WHEELS),$(DEFAULT_WHEELS))" gguf platformdirs

wheels: $(VENV)/.wheels
	$(BIN)/python tools/wheels.py $(ARGS)

# It is tried once: pintpot runs without Vulkan.
$(SHADERC):
	-"$(CONDA)" create -qy -p "$(CURDIR)/$@" --override-channels -c conda-forge shaderc
	@mkdir -p $@

$(VENV)/.created:
	@"$(PYTHON)" -c '$(NEW_ENOUGH)' 2>/dev/null || { \
		echo "pintpot needs Python 3.11 or newer. Install it, or name it: make PYTHON=/path/to/python"; \
		exit 1; }
	@"$(PYTHON)" -m venv $(VENV) || { \
		echo "Python cannot make a virtual environment. On Debian or Ubuntu, install python3-venv."; \
		exit 1; }
	@touch $@

$(VENV)/.installed: $(VENV)/.created pyproject.toml constraints.txt $(NATIVE)
	@echo "Installing pintpot. Its kernels take a few minutes to compile."
	$(INSTALL) -e .
	@touch $@

# One extra's packages. Installing ".[extra]" would compile the kernels again.
$(addprefix $(VENV)/.,dev oracles gpu wheels): $(VENV)/.%: $(VENV)/.created pyproject.toml constraints.txt
	@$(BIN)/python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb")); \
		print(*project["project"]["optional-dependencies"]["$*"], sep="\n")' > $@.txt
	$(INSTALL) -r $@.txt
	@touch $@

# torch may bring a Triton of its own, so ours is installed again after it.
$(VENV)/.gpu: $(if $(filter test-sample test-full,$(MAKECMDGOALS)),$(VENV)/.oracles)

$(RIVAL_VENV)/.installed: | $(VENV)/.created
	@echo "Compiling llama.cpp for this CPU. This takes some minutes, once."
	$(BIN)/python -m venv $(RIVAL_VENV)
	$(RIVAL_VENV)/bin/python -m pip install --no-binary llama-cpp-python llama-cpp-python
	@touch $@
