BIN := .venv/bin
UV := $(or $(shell command -v uv),.uv/bin/uv)
INSTALL := $(UV) pip install --python .venv --constraints constraints.txt --compile-bytecode
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-quick lint reference upgrade

demo: .venv/.installed
	$(BIN)/sslkit demo

test: .venv/.installed-dev
	$(PYTEST) $(PYTEST_ARGS)

test-quick: .venv/.installed-dev
	$(PYTEST) -m 'not slow and not download and not extended' $(PYTEST_ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

reference: .venv/.installed
	$(BIN)/python docs/generate_reference.py

upgrade: | $(UV)
	$(UV) pip compile pyproject.toml --extra dev --universal --upgrade --no-header --no-annotate --quiet \
		--python-version $(shell cat .python-version) --output-file constraints.txt

# Runs outside the checkout, where pyenv would refuse a .python-version that it has not installed.
.uv/bin/uv:
	cd / && python3 -m venv "$(CURDIR)/.uv"
	.uv/bin/pip install --quiet uv

.venv/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --clear .venv

.venv/.installed: pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(INSTALL) --editable .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/.installed
