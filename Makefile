# Everything is installed into .venv, which also sees the packages of the Python that makes it.
# So a machine's own ROCm or CUDA torch, Triton and aiter are used where they exist, and never replaced.
# A tool that was already installed has no script in .venv/bin, so tools are run as modules.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
RUN := $(BIN)/python -m
PIP := $(RUN) pip install --quiet --no-compile
TORCH ?= torch==2.13.0
TRITON ?= triton==3.6.0
NVRTC ?= nvidia-cuda-nvrtc==13.0.* cuda-bindings==13.0.*
JOBS ?= auto
VLLM ?= vllm==0.36.0
VLLM_ENV := .cache/vllm
VLLM_PIP := $(VLLM_ENV)/bin/python -m pip install --quiet --no-compile --no-warn-conflicts
APT := $(shell test "$$(id -u)" = 0 || echo sudo) apt-get
export PATH := $(BIN):$(PATH)

.PHONY: demo test test-qlora lint test-newest-triton test-vllm-triton test-true-size test-rocm test-vllm gpu-report refit llvm

demo: .venv/installed
	$(RUN) fp4gemm run 16 2112 7168

test: .venv/dev-installed .cache/aiter/fetched llvm
	$(RUN) pytest -n $(JOBS) --maxprocesses 16 --dist loadfile $(PYTEST_ARGS)

lint: .venv/dev-installed llvm
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	clang-format-22 --dry-run -Werror hip/*.hip scripts/rocm/*.hip fp4gemm/sim/*.c fp4gemm/sim/include/hip/* \
	  fp4gemm/backends/sm90/cuda/*

# The kernels under two other Tritons: the newest, and that of vLLM's ROCm image.
test-newest-triton: OTHER_TRITON = triton
test-vllm-triton: OTHER_TRITON = triton==3.8.*
test-newest-triton test-vllm-triton: .venv/dev-installed .cache/aiter/fetched llvm
	$(PIP) --upgrade --no-deps --target .cache/$(@:test-%=%) "$(OTHER_TRITON)"
	PYTHONPATH=.cache/$(@:test-%=%) $(RUN) pytest -n $(JOBS) -m newest_triton tests/gfx950 tests/portable

# MoE at its true size in the simulator: the board, the rows, and bugs that a smaller shape hides.
# Also the contract on `combine_tokens`.
test-true-size: .venv/dev-installed .cache/aiter/fetched llvm
	$(RUN) pytest -n $(JOBS) --maxprocesses 4 --true-size -m true_size \
	  tests/leaderboard tests/routing tests/contract $(PYTEST_ARGS)

# Composable Kernel's MoE stages, and what hiprtc builds, in the simulator. A stage takes a minute to compile;
# CK_STAGES names some, and by default all are built. ROCm's packages are unpacked into .cache/rocm.
test-rocm: .venv/dev-installed .cache/aiter/fetched llvm
	$(RUN) scripts.rocm.ck_build $(CK_STAGES)
	$(RUN) pytest -n $(JOBS) --maxprocesses 16 --rocm -m rocm tests/aiter $(PYTEST_ARGS)
	FP4GEMM_AITER_KERNELS=.cache/aiter $(RUN) tests.aiter.ck_estimates

# Fine-tunes SmolLM2 with TRL, then merges, saves and loads it.
test-qlora: .venv/dev-installed
	$(BIN)/python benchmarks/qlora_recipe.py load

# Real vLLM engines on the CPU. docs/vllm.md says what stands in for the GPU, and how to test on one.
test-vllm: $(VLLM_ENV)/installed
	command -v ip >/dev/null || { $(APT) update -qq && $(APT) install -y -qq iproute2; }
	$(VLLM_ENV)/bin/python -m pytest -n $(JOBS) --maxprocesses 4 tests/vllm $(PYTEST_ARGS)

# Times and checks fp4gemm on this machine's GPU, into gpu-report.json.
gpu-report: .venv/installed
	$(RUN) fp4gemm report

# Refits the clock to the published timings, and prints its errors. It takes about 20 minutes of one core.
refit: .venv/dev-installed .cache/aiter/fetched llvm
	test -d .cache/aiter-source || git clone --bare https://github.com/ROCm/aiter .cache/aiter-source
	test -d .cache/flydsl || $(PIP) --no-deps --target .cache/flydsl flydsl==0.3.1
	PYTHONPATH=.cache/flydsl $(RUN) scripts.clock.refit --aiter .cache/aiter-source \
	  --plot docs/estimates.png --write

llvm:
	@for tool in clang-22 ld.lld-22 llvm-objdump-22 clang-format-22; do \
	  command -v $$tool >/dev/null && continue; \
	  $(APT) update -qq && $(APT) install -y -qq clang-22 lld-22 llvm-22 clang-format-22; exit; \
	done

.venv/installed: pyproject.toml
	test -d .venv || $(PYTHON) -m venv --system-site-packages .venv
	$(BIN)/python -c "import torch" 2>/dev/null || $(PIP) "$(TORCH)"
	$(PIP) --editable .
	touch $@

.venv/dev-installed: .venv/installed
	$(BIN)/python -c "import triton" 2>/dev/null || $(PIP) "$(TRITON)"
	$(BIN)/python -c "import sys, torch; sys.exit(not torch.version.cuda)" || $(PIP) $(NVRTC:%="%")
	$(PIP) --editable ".[dev]"
	touch $@

# vLLM's own wheel, which is built for CUDA, without those of its needs that are for a GPU or would bring one in.
$(VLLM_ENV)/installed: pyproject.toml Makefile
	test -d $(VLLM_ENV) || $(PYTHON) -m venv $(VLLM_ENV)
	$(VLLM_PIP) --no-deps "$(VLLM)" xgrammar==0.2.9 compressed-tensors==0.20.1 loguru
	sed -n 's/^Requires-Dist: //p' $(VLLM_ENV)/lib/*/site-packages/vllm-*.dist-info/METADATA \
	  | grep -viEf tests/vllm/gpu-needs.txt > $(VLLM_ENV)/needs.txt
	$(VLLM_PIP) "$(TORCH)" -r $(VLLM_ENV)/needs.txt pytest pytest-xdist hypothesis httpx \
	  --editable ".[models]" --editable tests/vllm/cpu_platform
	touch $@

.cache/aiter/fetched: | .venv/dev-installed
	$(RUN) fp4gemm.sim.fetch .cache/aiter
	touch $@
