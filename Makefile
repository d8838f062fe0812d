# `make serve` runs the server, `make test` runs every check, `make check` the fast ones, `make lint` only the static
# ones, `make guests` rebuilds the built-in guests, `make fuzz` fuzzes the parsers, `make dist` packs a tarball, and
# `make wheel` a wheel too. Each installs what it needs: compilers, CMake, BLAS and Chromium with apt-get, and the rest
# into TOOLS, which is safe to delete.
#
#   make serve ARGS='--config configs/server.yaml'
#   make test-e2e ARGS='tests/api -k stream'
#   make fuzz ARGS='60 gguf schema'

TOOLS := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/ws-host-dev
PYTHON := $(TOOLS)/python/bin/python
# What the Python guest imports, generated so that it can be type-checked.
BINDINGS := $(TOOLS)/python-bindings

export CARGO_TARGET_DIR ?= $(TOOLS)/target
export WS_GUEST_TARGET_DIR ?= $(TOOLS)/guest-target
export WS_HOST_BIN ?= $(abspath $(CARGO_TARGET_DIR))/release/ws-host

# One profile and one set of features throughout, so that each dependency is compiled once.
WHOLE := --release --locked --workspace
GUESTS := --manifest-path guests/Cargo.toml
# Empty when the wasm target comes from rustup.
WITH_WASM = WS_WASM_TOOLCHAIN="$${WS_WASM_TOOLCHAIN:-$$(ls -d "$(TOOLS)/rust-wasm/bin" 2>/dev/null)}"

.PHONY: build serve dist wheel guests fuzz check test lint test-rust test-guests test-e2e setup setup-build setup-wasm setup-python
.NOTPARALLEL:

build: setup-build
	cargo build $(WHOLE)

serve: build
	"$(WS_HOST_BIN)" serve $(ARGS)

dist: setup-build
	@scripts/dist.sh

wheel: dist
	@python3 scripts/build_wheel.py

guests: setup-wasm
	$(WITH_WASM) guests/build.sh

fuzz: setup-build
	@scripts/fuzz.sh $(ARGS)

check: lint test-rust test-guests

test: setup lint test-rust test-guests test-e2e

lint: setup-build setup-python
	@{ cargo fmt --version && cargo clippy --version; } >/dev/null 2>&1 || rustup component add rustfmt clippy
	cargo fmt --all --check
	cargo fmt --all --check $(GUESTS)
	"$(PYTHON)" -m ruff check
	"$(PYTHON)" -m ruff format --check
	rm -rf "$(BINDINGS)"
	"$(TOOLS)/python/bin/componentize-py" --quiet --wit-path wit --world controller bindings "$(BINDINGS)"
	MYPYPATH="$(BINDINGS)" "$(PYTHON)" -m mypy
	cargo clippy $(WHOLE) --all-targets -- -D warnings
	cargo clippy $(WHOLE) $(GUESTS) --all-targets -- -D warnings

test-rust: setup-build setup-python
	@scripts/setup-postgres.sh
	scripts/with-nvrtc.sh cargo test $(WHOLE)
	"$(PYTHON)" tests/with_postgres.py cargo test $(WHOLE) --test store -- --skip files:: --skip waiting::

test-guests: setup-wasm
	cargo test $(WHOLE) $(GUESTS)
	$(WITH_WASM) guests/build.sh --check

test-e2e: setup wheel
	cargo build $(WHOLE) --all-targets
	$(WITH_WASM) "$(PYTHON)" -m pytest $(ARGS)

setup: setup-build setup-wasm setup-python
	@scripts/setup-peers.sh
	@scripts/setup-deploy.sh
	@scripts/setup-postgres.sh

setup-wasm: setup-build

setup-build setup-wasm setup-python:
	@scripts/$@.sh
