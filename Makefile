# Each target first builds .venv/ if it is missing, or older than the files that describe it.
CONDA := $(shell command -v micromamba || command -v mamba || command -v conda)
PYTHON ?= $(shell for p in python3.12 python3; do $$p -c '' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
READY := .venv/.ready

.PHONY: run test quick lint lab env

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
	$(BIN)/pip install --quiet --editable '.[all]'
else
	"$(CONDA)" env create --quiet --yes --prefix "$(CURDIR)/.venv" --file environment.yml
# Imported first, a wheel such as onnxruntime loads the system's C++ library, which may be too old for conda's torch.
	[ ! -e .venv/lib/libstdc++.so.6 ] || echo 'import ctypes, sys; ctypes.CDLL(sys.prefix + "/lib/libstdc++.so.6")' \
		> .venv/lib/python3.12/site-packages/libstdcxx.pth
endif
# The tests' oracle for profiles. Its pins would replace matplotlib.
	$(BIN)/python -m pip install --quiet --no-deps tt-perf-report==1.4.1
	touch $@
