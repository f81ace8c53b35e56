# Each target sets up what it needs in .venv. To use an environment of your own, untouched, name it:
#
#     make test VENV=~/envs/torch
#     make test PYTHON=python
#
# PIN adds requirements to the set-up, as in PIN=torch==2.11.0. PYTEST_ARGS is passed on to pytest.
# test-oldest always uses an environment of its own, .venv-oldest.

ifdef VENV
PYTHON ?= $(VENV)/bin/python
endif

ifndef PYTHON
PYTHON := .venv/bin/python
# A stamp for each extra, so that the demo does not wait for the tests' dependencies.
needs = .venv/installed-$(1)
endif

BIN = $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_path('scripts'))")
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

# Before 2.13 the write barrier is built on copy-on-write, and takes other locks.
OLDEST_PIN := torch==2.11.0 torchvision==0.26.0
OLDEST_TESTS := tests/dispatch tests/tensor tests/ir/test_write_barrier.py tests/ir/test_never_stale.py \
	tests/device/test_write_hook.py tests/runtime/test_addresses.py tests/workflows/test_threads.py

# PYTEST_ARGS=-n0 runs the tests in one process.
ON_EVERY_CORE := --numprocesses=auto

.PHONY: demo test test-oldest test-races wheel lint format clean
.NOTPARALLEL:

demo: $(call needs,demo)
	$(PYTHON) examples/demo.py

# Workers that each use every core only slow one another down.
test test-oldest: export OMP_NUM_THREADS ?= 1

# Building first shows a compiler error once, instead of as a failure in every test.
test: $(call needs,test)
	$(PYTHON) -m eagerlayout build
	$(PYTHON) -m pytest $(ON_EVERY_CORE) $(PYTEST_ARGS)

test-oldest: .venv-oldest/installed
	.venv-oldest/bin/python -m eagerlayout build
	.venv-oldest/bin/python -m pytest $(ON_EVERY_CORE) $(OLDEST_TESTS) $(PYTEST_ARGS)

# Torch itself is not instrumented. The tests left out limit memory or count a thread's sleeps.
test-races: export EAGERLAYOUT_CXXFLAGS := -fsanitize=thread -O1 -g1
test-races: $(call needs,test)
	$(PYTHON) -c "from eagerlayout.native import build; build.build()"
	OMP_NUM_THREADS=1 TSAN_OPTIONS="ignore_noninstrumented_modules=1 halt_on_error=1" \
	LD_PRELOAD=$$($(CXX) -print-file-name=libtsan.so) setarch --addr-no-randomize $(PYTHON) -m pytest --capture=sys \
		tests/device/test_launch_thread.py tests/workflows/test_overtaking.py -k "not (memory or holds_up or idle)" $(PYTEST_ARGS)

# With no isolation, since the library is for the torch of this environment.
wheel: $(call needs,wheel)
	HATCH_BUILD_HOOK_ENABLE_CUSTOM=true $(PYTHON) -m build --wheel --no-isolation

lint: $(call needs,dev)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	find csrc eagerlayout -name '*.cpp' -o -name '*.h' | xargs "$(BIN)/clang-format" --dry-run -Werror

format: $(call needs,dev)
	$(PYTHON) -m ruff check --fix-only .
	$(PYTHON) -m ruff format .
	find csrc eagerlayout -name '*.cpp' -o -name '*.h' | xargs "$(BIN)/clang-format" -i

clean:
	rm -rf .venv .venv-oldest dist .hypothesis .mypy_cache .pytest_cache .ruff_cache

.venv/bin/pip .venv-oldest/bin/pip: %/bin/pip:
	python3 -m venv $*

.venv-oldest/installed: pyproject.toml Makefile | .venv-oldest/bin/pip
	.venv-oldest/bin/python -m pip install --editable ".[test]" $(OLDEST_PIN)
	touch $@

.venv/installed-%: pyproject.toml | .venv/bin/pip
	.venv/bin/python -m pip install --editable ".[$*]" $(PIN)
	touch $@ $(if $(filter dev,$*),.venv/installed-test) $(if $(filter dev test,$*),.venv/installed-demo .venv/installed-wheel)
