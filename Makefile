PYTHON ?= python3
VENV ?= .venv
# Empty means: the torch that $(PYTHON) already has, or else 2.13.0.
TORCH ?=
# Pairs of torch and Python that between them touch each supported release of both.
MATRIX ?= 2.11.0-3.10 2.12.1-3.12 2.13.0-3.11 2.14.1-3.11 2.15.0-3.13 2.16.0-3.14

RUN = $(VENV)/bin/python
PIP = $(RUN) -m pip install --quiet --disable-pip-version-check
TORCH_HOME = import importlib.util, pathlib; print(pathlib.Path(importlib.util.find_spec("torch").origin).parents[1])

.PHONY: demo test test-quick test-nccl test-gpu test-matrix test-sanitizers sanitize lint bench

demo: $(VENV)/has-commtrace
	$(RUN) -m commtrace demo

test: $(VENV)/has-test
	$(RUN) -m commtrace build
	$(RUN) -m pytest

# A little of each layer, without compiled models, frameworks or whole jobs.
QUICK = tests/test_imports.py tests/test_native_layers.py tests/test_stored_journals.py \
  $(patsubst %,tests/tables/test_%.py,asides journal kineto_files real_journals stored_history) \
  $(patsubst %,tests/capture/test_%.py,completion modules_and_steps operators profiler redistributions stub) \
  $(patsubst %,tests/analysis/test_%.py,cost diagnosis join stragglers) \
  $(patsubst %,tests/graph/test_%.py,replay step_time streams) \
  $(patsubst %,tests/findings/test_%.py,call_rules diff) \
  $(patsubst %,tests/export/test_%.py,files report timeline) \
  $(patsubst %,tests/causes/test_%.py,ddp pipeline) tests/debug/test_mode.py

test-quick: $(VENV)/has-test
	$(RUN) -m commtrace build
	$(RUN) -m pytest $(QUICK)

# Both of torch's NCCL backends, on real GPUs if there are any and otherwise on tests/mock_gpu.
test-nccl:
	$(MAKE) test-gpu TORCH=2.14.1 VENV=.venv-2.14.1
	$(MAKE) .venv-2.16.0/has-torchtitan test-gpu TORCH=2.16.0 VENV=.venv-2.16.0

test-gpu: $(VENV)/has-test-gpu
	$(RUN) -m commtrace build
	$(RUN) -m pytest tests/gpu

test-matrix:
	for pair in $(MATRIX); do \
	  $(MAKE) test TORCH=$${pair%-*} PYTHON=python$${pair#*-} VENV=.venv-$$pair || failed="$$failed $$pair"; \
	done; \
	test -z "$$failed" || { echo "Failed:$$failed"; exit 1; }

# The tests in which threads meet in the C++ part, and those that reach the rest of it.
THREADED = $(patsubst %,tests/capture/test_%.py,completion device events future_waits history journal_writer modules_and_steps spans) \
  $(patsubst %,tests/gpu/test_%.py,aborts graphs stream_waits)
UNTHREADED = $(patsubst %,tests/capture/test_%.py,custom operators profiler redistributions symmetric_memory)

test-sanitizers:
	$(MAKE) sanitize TORCH=2.16.0 VENV=.venv-2.16.0

sanitize: $(VENV)/has-test
	$(RUN) -m tests.sanitizers thread $(THREADED)
	$(RUN) -m tests.sanitizers address $(THREADED) $(UNTHREADED)

lint: $(VENV)/has-lint
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	find benchmarks csrc tests -name '*.h' -o -name '*.c' -o -name '*.cpp' | xargs $(VENV)/bin/clang-format --dry-run -Werror

# TRACES is a folder of torch.profiler traces with NCCL kernels; see benchmarks/kineto.py.
bench: $(VENV)/has-commtrace
	$(RUN) benchmarks/overhead.py
	-$(RUN) benchmarks/overhead_profile.py
	-$(RUN) benchmarks/debug_mode.py
	$(RUN) benchmarks/export.py
	$(RUN) -m benchmarks.scale
	$(RUN) -m benchmarks.scale --ranks 64 --calls 200000 --calls-a-step 1000
	$(RUN) -m benchmarks.scale --ranks 1024 --calls 10000 --repeats 3
	$(RUN) -m benchmarks.reading
	$(RUN) -m benchmarks.slowdowns
	$(RUN) -m benchmarks.hangs
	$(RUN) -m benchmarks.watch_faults
	$(RUN) -m benchmarks.watch_soak
	$(RUN) -m benchmarks.watch_cost
	$(RUN) -m benchmarks.week
ifdef TRACES
	$(PYTHON) -m venv .venv-hta
	.venv-hta/bin/pip install --quiet HolisticTraceAnalysis==0.5.0 --editable .
	.venv-hta/bin/python benchmarks/kineto.py speed $(TRACES)
	$(RUN) benchmarks/kineto.py memory $(TRACES)
endif

$(VENV)/has-torch:
	$(PYTHON) -m venv $(VENV)
	@if [ -z "$(TORCH)" ] && home=$$($(PYTHON) -c '$(TORCH_HOME)' 2>/dev/null); then \
	  echo "$$home" > "$$($(RUN) -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/installed-torch.pth"; \
	else \
	  $(PIP) torch==$(or $(TORCH),2.13.0); \
	fi
	touch $@

$(VENV)/has-torchtitan: $(VENV)/has-torch requirements-torchtitan.txt
	$(PIP) --requirement requirements-torchtitan.txt
	touch $@

# Megatron's own requirements are for a GPU.
$(VENV)/has-frameworks: $(VENV)/has-test
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(PIP) --no-build-isolation deepspeed==0.20.3
	$(PIP) --no-deps megatron-core==0.16.1
	touch $@

$(VENV)/has-commtrace: $(VENV)/has-torch pyproject.toml
	$(PIP) --editable .
	touch $@

$(VENV)/has-test $(VENV)/has-test-gpu $(VENV)/has-lint: $(VENV)/has-%: $(VENV)/has-torch pyproject.toml
	$(PIP) --editable '.[$*]'
	touch $@
