# Every target sets up what it needs, into .venv and build.
OWN_PATH := $(PATH)
export PATH := $(CURDIR)/.venv/bin:$(PATH)

C_FILES = $(shell find include src python/ext tests bench examples -name '*.[ch]')
PYTEST = python -m pytest -q -n 2 --dist loadfile
sanitize_asan = address,undefined
sanitize_tsan = thread
# Before GCC 14, sanitizers crash at random under a kernel that randomises addresses widely.
FIXED_LAYOUT = $(shell setarch -R true 2>/dev/null && echo setarch -R)

.PHONY: setup demo test test-c-plain test-python test-slow test-torchft test-neon test-monarch lint format bench

setup:
	@scripts/setup

demo: setup
	danaus train --replicas 4 --steps 300 --fault kill --fault-every 1s --max-faults 20

test: test-c-plain test-c-asan test-c-tsan test-python

test-c-plain: setup
	ctest --test-dir build/dev -j 2 --output-on-failure

test-c-%: setup build/%/build.ninja
	@ninja -C build/$* --quiet
	$(FIXED_LAYOUT) ctest --test-dir build/$* -j 2 --output-on-failure

.PRECIOUS: build/%/build.ninja
build/%/build.ninja: | setup
	@cmake -S . -B build/$* -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Debug \
		-DDANAUS_TESTS=ON -DDANAUS_PYTHON=OFF -DDANAUS_SANITIZE=$(sanitize_$*) >/dev/null

test-python: setup
	$(PYTEST) -m "not slow"

test-slow: setup
	$(PYTEST) -m slow

# Real schedulers and networks, in beds on this machine. Each bed installs what it needs, or says
# why the machine cannot host it.
.PHONY: test-clusters
test-clusters: setup
	$(PYTEST) -rsfE --timeout=1200 --durations=10 tests/clusters

# The dashboard and the report, in Chromium.
.PHONY: test-browser
test-browser: setup
	@scripts/need chromium fonts-dejavu-core
	python -m pytest -q tests/browser

# An sdist, and the wheel that is built from it, in dist/.
.PHONY: dist test-install
dist: setup
	rm -rf dist
	python -c 'from scikit_build_core.build import build_sdist; build_sdist("dist")'
	python -m pip wheel -q --disable-pip-version-check --no-deps --no-build-isolation -w dist dist/*.tar.gz

FROM = wheel
test-install: dist
	scripts/try-install $(FROM)

# The GPU paths with no GPU: on the vendors' real headers and libraries, and on stand-ins.
.PHONY: vendor test-devices test-rocm test-gpu
vendor: setup
	@scripts/vendor

test-devices: vendor build/asan/build.ninja build/tsan/build.ninja
	@for build in dev asan tsan; do ninja -C build/$$build --quiet standins gpu_conformance || exit; done
	$(FIXED_LAYOUT) $(PYTEST) tests/gpu --ignore tests/gpu/hardware

# The real HIP 7 and RCCL, with no GPU.
test-rocm: setup
	scripts/try-rocm

# On a machine with a GPU. It needs no network and no .venv: see docs/gpus.md.
test-gpu:
	@PATH='$(OWN_PATH)' scripts/test-gpu $(OPENSSL_INCLUDE)

# The tests of the actor API's rules, on Monarch itself.
test-monarch:
	CONTRACT_SUBJECT=monarch scripts/peer-env monarch python -m pytest -q tests/python/contract

# The losses of the torchft examples, on Danaus and on torchft itself.
test-torchft: setup
	COMPARE_WITH_TORCHFT=1 python -m pytest -q tests/python/torchft_api -k agrees_with_torchft

# The NEON kernels, under an emulator.
test-neon:
	@scripts/need gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
	@mkdir -p build
	aarch64-linux-gnu-gcc -std=gnu17 -O2 -Wall -Wextra -Werror -ffp-contract=off -static -Iinclude -Isrc \
		tests/c/collective/test_kernels.c src/collective/kernels*.c src/base/error.c \
		-D_GNU_SOURCE -DDANAUS_VERSION='""' -lm -o build/test-neon
	qemu-aarch64 build/test-neon

lint: vendor
	ruff check .
	ruff format --check .
	clang-format --dry-run --Werror $(C_FILES)
	mypy
	scripts/tidy $(filter %.c,$(C_FILES))

format: setup
	ruff check --select I --fix -q .
	ruff format -q .
	clang-format -i $(C_FILES)

bench: setup
	python bench/run.py $(BENCH)

.PHONY: soak
MINUTES = 30
soak: setup
	python bench/soak.py --minutes $(MINUTES)

.PHONY: fuzz
SECONDS = 60
fuzz: setup
	scripts/fuzz $(SECONDS) $(FUZZ_FLAGS)

.PHONY: simulate test-mutations
SEEDS = 1000000
FIRST = 0
simulate: setup
	build/dev/quorum_simulation $(SEEDS) $(FIRST)

test-mutations: setup
	python tests/c/quorum/mutations.py
