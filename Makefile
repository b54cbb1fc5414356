# Each target sets up what it needs in .venv. ARGS goes to the program: make demo ARGS=--help

PYTHON ?= python3
VENV ?= .venv
TORCH := torch==2.13.0
BIN := $(VENV)/bin
ARM ?= build/arm
CXX_SOURCES = $(shell find src tests examples benchmarks -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
# One worker a core and one thread a worker: more threads would only fight for the cores.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=16 --dist=worksteal

.PHONY: help demo serve programs test sweep soak asan tsan arm bench docs lint format native wheel clean
.NOTPARALLEL:

help: ## List the targets
	@sed -n 's/^\([a-z]*\):.*## /\1\t/p' Makefile

demo: $(VENV)/.demo native ## Answer several prompts from one captured decode step
	$(BIN)/python examples/demo.py $(ARGS)

serve: $(VENV)/.triton native ## Install vllm-ascend, and serve a small chat model on port 8000
	$(BIN)/python -m programs.serving.server $(ARGS)

programs: $(VENV)/.triton native ## Install and run programs for Ascend cards, and write docs/programs.md
	$(BIN)/python -m programs $(ARGS)

test: $(VENV)/.test native ## Run the tests
	$(PYTEST) $(ARGS)

sweep: $(VENV)/.test native ## Compare every OpInfo entry with the plain engine
	$(PYTEST) tests/native/opinfo --sweep $(ARGS)

soak: $(VENV)/.test native ## Run 10,000 random graph programs, and 100,000 replays
	$(PYTEST) tests/graphs/test_programs.py tests/graphs/test_scale.py --long $(ARGS)

asan: $(VENV)/.test ## Run the graph, stream, task and extension tests under AddressSanitizer
	PYTHON=$(BIN)/python tests/native/sanitizers/run address $(ARGS)

tsan: $(VENV)/.test ## The same under ThreadSanitizer
	PYTHON=$(BIN)/python tests/native/sanitizers/run thread $(ARGS)

arm: $(ARM)/.made ## Cross-build the wheel for aarch64, and run a sample of the tests under qemu-user
	PYTHON=$(PYTHON) tools/arm/test $(ARM) $(ARGS)

bench: $(VENV)/.bench native ## Measure npu against the plain engine
	$(BIN)/python -m benchmarks $(ARGS)

docs: $(VENV)/.docs native ## Build the manual into build/docs/
	$(BIN)/python -m tools.site
	$(BIN)/zensical build --strict --clean

lint: $(VENV)/.lint ## Check style and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: $(VENV)/.lint ## Format the Python and the C++
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_SOURCES)

native: $(VENV)/.package ## Build the native core and the cpu engine's kernels, if they have changed
	$(BIN)/python -m anynpu.ops

wheel: $(VENV)/.package ## Write to dist/ a wheel that needs no compiler, for the installed PyTorch
	$(BIN)/python tools/build_wheel.py $(ARGS)

clean: ## Remove the virtual environment and the build products
	rm -rf .venv build dist src/*.egg-info

# PyTorch comes first and alone, or pip would resolve the package's range to the newest release.
$(VENV)/.package: pyproject.toml
	$(PYTHON) -c "import sys; sys.version_info >= (3, 11) or sys.exit('anynpu needs Python 3.11 or later: make PYTHON=...')"
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install $(TORCH)
	$(BIN)/python -m pip install --editable .
	touch $@

$(addprefix $(VENV)/., demo triton test bench docs lint): $(VENV)/.%: $(VENV)/.package
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@

$(ARM)/.made: tools/arm/make-environment
	PYTHON=$(PYTHON) $< $(ARM) $(TORCH) numpy wrapt expecttest hypothesis pytest scipy
	touch $@
