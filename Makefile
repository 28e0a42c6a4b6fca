# Each target first builds .venv/ if it is missing, or older than the files that describe it.
CONDA := $(shell command -v micromamba || command -v mamba || command -v conda)
PYTHON ?= $(shell for p in python3.12 python3; do $$p -c '' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
READY := .venv/.ready
# JAX for CUDA needs numpy 2 and ttnn needs numpy 1, so a host gets one of them. With both kinds of card, ttnn.
EXTRA ?= $(shell [ ! -e /dev/tenstorrent ] && nvidia-smi -L >/dev/null 2>&1 && echo all-cuda || echo all)
WORKBENCH_STUB_ENV ?= .venv-stub

.PHONY: run test quick lint lab env stub

run: $(READY)
	$(BIN)/papermill notebooks/denoise.ipynb -p version n16 $(ARGS)

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

quick: $(READY)
	$(MAKE) test ARGS='-m "not slow" $(ARGS)'

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

lab: $(READY)
	PATH="$(CURDIR)/$(BIN):$$PATH" jupyter lab $(ARGS)

env: $(READY)

$(READY): environment.yml pyproject.toml
	rm -rf .venv
ifeq ($(CONDA),)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[$(EXTRA)]'
else ifneq ($(EXTRA),all)
# Only Python comes from conda, so that torch, JAX and onnxruntime share one set of CUDA libraries.
	"$(CONDA)" create --quiet --yes --prefix "$(CURDIR)/.venv" --override-channels --channel conda-forge python=3.12 pip
	$(BIN)/python -m pip install --quiet --editable '.[$(EXTRA)]'
else
	"$(CONDA)" env create --quiet --yes --prefix "$(CURDIR)/.venv" --file environment.yml
# Imported first, a wheel such as onnxruntime loads the system's C++ library, which may be too old for conda's torch.
	[ ! -e .venv/lib/libstdc++.so.6 ] || echo 'import ctypes, sys; ctypes.CDLL(sys.prefix + "/lib/libstdc++.so.6")' \
		> .venv/lib/python3.12/site-packages/libstdcxx.pth
endif
# The tests' oracle for profiles. Its pins would replace matplotlib.
	$(BIN)/python -m pip install --quiet --no-deps tt-perf-report==1.4.1
	touch $@

# torch's CUDA build, about 6 GB, for the tests on the stub runtime. They skip without it.
stub: $(WORKBENCH_STUB_ENV)/.ready

$(WORKBENCH_STUB_ENV)/.ready: tests/stub_cuda/requirements.txt pyproject.toml
	$(PYTHON) -m venv "$(@D)"
	"$(@D)/bin/pip" install --quiet --no-compile --requirement tests/stub_cuda/requirements.txt --editable '.[torch]'
	touch "$@"
