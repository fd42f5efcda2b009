# Each target makes .venv first, if it has to. None needs root, a compiler or a GPU.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses logical --maxprocesses 4
LINKED_FROM_DOCS := README.md LICENSE docs benchmarks cltoolkit examples launch slurm
FFCV_PACKAGES := g++ pkg-config libopencv-dev libturbojpeg0-dev libgl1

.PHONY: run test quick lint docs coverage stress bench gpu tools

run: .venv/installed  ## Train the default experiment.
	$(BIN)/cltoolkit train

test: lint docs  ## Lint, then run the tests. One that lacks a system package skips, and names it.
	$(PYTEST)

quick: lint  ## Lint, then run the fast tests that need no cluster and no second process.
	$(PYTEST) --quick -rfE

docs: .venv/installed-dev  ## Build the manual in build/site. A broken link is an error.
	mkdir -p build/pages
	for part in $(LINKED_FROM_DOCS); do ln -sfn ../../$$part build/pages/$$part; done
	$(BIN)/mkdocs build

lint: tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A worker that is forked in a test's folder would leave its counts there.
coverage: export COVERAGE_FILE := $(CURDIR)/.coverage
coverage: tools  ## The tests, with the coverage of the package in all of their processes.
	$(PYTEST) --cov --cov-report term-missing:skip-covered --cov-fail-under 90

stress: tools  ## 200 random kills, and the tests that are too long for `make test`.
	$(BIN)/python scripts/kill_stress.py
	$(BIN)/pytest -m long

bench: tools  ## All CPU benchmarks. Run nothing else meanwhile.
	benchmarks/peers/setup.sh
	.venv-peers/bin/python -m benchmarks.peers
	.venv-peers/bin/python -m benchmarks.peers.formats
	$(BIN)/python -m benchmarks.scale

gpu: tools  ## All GPU tests and benchmarks, on however many GPUs there are.
	$(BIN)/pip install --quiet scikit-image scikit-learn  # for their photographs
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks.gpu

tools: .venv/installed-dev
	@if $(BIN)/python -c 'import importlib.util as u; exit(not u.find_spec("ffcv"))'; then :; \
	elif command -v g++ >/dev/null && pkg-config opencv4 libturbojpeg 2>/dev/null; then \
		$(BIN)/pip install --quiet --editable '.[ffcv]'; \
	else echo "FFCV's tests will skip. To run them: apt-get install $(FFCV_PACKAGES)"; fi

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
