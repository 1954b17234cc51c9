BIN := .venv/bin
# The uv on the PATH, or else a copy that pip installs into .uv.
UV := $(or $(shell command -v uv),.uv/bin/uv)

.PHONY: install demo test test-fast lint docs pins

install: .venv/installed

.uv/bin/uv:
	python3 -m venv .uv
	.uv/bin/pip install --quiet uv

# uv uses the Python version in .python-version, and downloads it if the machine has none.
.venv/installed: pyproject.toml constraints.txt .python-version | $(UV)
	$(UV) venv --quiet --clear .venv
	$(UV) pip install --quiet --compile-bytecode --python .venv --constraint constraints.txt \
		--editable . --group dev
	touch $@

demo: install
	$(BIN)/tnf demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

test-fast: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m 'not slow'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: install
	$(BIN)/python docs/make_api_reference.py

# Moves every dependency to its latest release.
pins: | $(UV)
	$(UV) pip compile pyproject.toml --quiet --upgrade --group dev --group image --no-annotate \
		--python-version $(shell cat .python-version) --python-platform x86_64-manylinux_2_28 \
		--custom-compile-command 'make pins' --output-file constraints.txt
