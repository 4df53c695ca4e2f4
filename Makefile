# Every target does its own set-up, in a virtual environment.
PYTHON ?= python3
VENV := .venv

# The extra for the newest CUDA that the driver and the GPU run; with no GPU, only the compiler.
CUDA_MAJOR := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]*Version: *\([0-9]*\).*/\1/p')
CAPABILITIES := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null)
GPU := $(if $(CUDA_MAJOR),$(if $(filter 12,$(CUDA_MAJOR))$(filter 7.0,$(CAPABILITIES)),cuda12,cuda13))
DEMO_EXTRAS := $(if $(GPU),[$(GPU)])
TEST_EXTRAS := [test,$(or $(GPU),nvrtc)]

.PHONY: demo test test-conformance test-targets test-wheel lint sanitize

demo: $(VENV)/demo-$(GPU).installed
	$(VENV)/bin/python examples/demo.py

# Many tests start another Python, which then need not compile the package again.
test: $(VENV)/test-$(GPU).installed
	$(VENV)/bin/python -m compileall -q fusec
	$(VENV)/bin/python -m pytest -q -n auto --maxprocesses 8

test-conformance: $(VENV)/test-$(GPU).installed
	PATH="$(abspath $(VENV))/bin:$$PATH" tests/check_conformance.sh

test-targets: $(VENV)/test-$(GPU).installed
	PATH="$(abspath $(VENV))/bin:$$PATH" tests/check_targets.sh

test-wheel: $(VENV)/test-$(GPU).installed
	PATH="$(abspath $(VENV))/bin:$$PATH" tests/check_wheel.sh

# Needs a GPU and the CUDA toolkit. API errors are left out: cuda-bindings probes for functions that a driver may lack.
sanitize: $(VENV)/test-$(GPU).installed
	for tool in memcheck racecheck; do \
		compute-sanitizer --tool $$tool --report-api-errors no --error-exitcode 1 \
			$(VENV)/bin/python -m pytest -q -m gpu tests/passes/test_ragged_edges.py \
			tests/passes/test_mechanisms.py::test_a_cluster_finishes_a_split_sum_in_the_same_launch \
			tests/runtime/test_networks.py::test_small_steps_take_any_view_and_any_pattern \
			tests/runtime/test_slicing.py::test_ranges_of_slices_add_up_to_the_whole || exit; \
	done

lint: $(VENV)/test-$(GPU).installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

$(VENV)/demo-$(GPU).installed: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install -q -e ".$(DEMO_EXTRAS)"
	touch $@

$(VENV)/test-$(GPU).installed: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install -q -e ".$(TEST_EXTRAS)"
	touch $@

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)
