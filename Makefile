# PYTHON: the interpreter to build .venv from. On an Ascend host, the one that has torch_npu.
#         By default the one used last time, then that of an existing .venv, then python3.
# ARGS:   more options for pytest, as in `make fuzz ARGS="--fuzz-ops glu"`; in `make kernels`
#         and `make ascend-c`, for `gradfuzz run`. `make test ARGS=--reverse` runs the tests in the
#         other order.
PYTHON ?= $(shell for python in "$$(head -n 1 .venv/origin 2>/dev/null)" .venv/bin/python; \
	do test -x "$$python" && echo "$$python" && exit; done; echo python3)

# Tools run as modules: one that an Ascend host has already gets no script in .venv/bin.
RUN := .venv/bin/python -m

.PHONY: fuzz kernels ascend-c test lint setup

fuzz: setup
	$(RUN) pytest --hypothesis-profile=npu $(ARGS)

# Opt-in: it takes about 2 GB, in an environment of its own. See docs/findings.md.
kernels:
	@"$(PYTHON)" scripts/kernels.py $(ARGS)

# Opt-in too, with an environment that micromamba builds. See docs/ascend-c.md.
ascend-c:
	@"$(PYTHON)" scripts/ascend_c.py $(ARGS)

test: setup
	$(RUN) pytest tests -n auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: setup
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

# The version is checked here, as an old interpreter could not even parse the script.
# Under PYTHONDONTWRITEBYTECODE, every process would otherwise compile the source anew.
setup:
	@"$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 10))' || { \
		echo "gradfuzz needs Python 3.10 or newer, which $(PYTHON) is not." \
			"Name another, as in: make PYTHON=python3.11" >&2; exit 1; }
	@"$(PYTHON)" scripts/setup_venv.py
	@$(RUN) compileall -q gradfuzz properties strategies
