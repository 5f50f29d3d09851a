PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

# Two workers with one thread each. More would slow down the tests that start several ranks.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

.PHONY: demo test test-all check-gpu install install-dev venv

# Train and test LeNet-5 on two processes, with no download.
demo: install
	$(BIN)/lightning-app fit --config configs/digits.yaml
	$(BIN)/lightning-app test --name digits --ckpt_path last --trainer.devices 2

# Each run lists its slowest tests. PYTEST_ARGS=--durations=0 gives the time of every one.
test: install-dev
	$(PYTEST) -m 'not slow' $(PYTEST_ARGS)

# Also the notebooks, the docs' commands, torchrun, kills and the long combinations.
test-all: install-dev
	$(PYTEST) $(PYTEST_ARGS)

# The shipped jobs on this machine's GPUs. A Python that has torch and Lightning is used as it is, with no download.
HAS_TORCH := import sys, importlib.util as u; sys.exit(not (u.find_spec("torch") and u.find_spec("lightning")))
check-gpu:
	@if $(PYTHON) -c '$(HAS_TORCH)'; then python='$(PYTHON)'; else $(MAKE) install && python=$(BIN)/python; fi && \
		$$python -m benchmarks.check_gpu $(CHECK_ARGS)

# An install that has finished leaves a copy of pyproject.toml, so one that was cut short or is out of date runs again.
install: REQUIREMENT := .
install-dev: REQUIREMENT := .[dev]
install install-dev: venv
	@cmp -s pyproject.toml $(VENV)/$@.done || cmp -s pyproject.toml $(VENV)/install-dev.done || \
		{ $(BIN)/python -m pip install --editable '$(REQUIREMENT)' && cp pyproject.toml $(VENV)/$@.done; }

# An environment without pip gets it. One that is missing, or whose Python does not run, is made anew.
venv:
	@test -f $(VENV)/pyvenv.cfg && { $(BIN)/python -m pip --version || $(BIN)/python -m ensurepip; } >/dev/null 2>&1 || \
		$(PYTHON) -m venv --clear $(VENV)
