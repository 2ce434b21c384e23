# Everything is set up in .venv on first use. Choose its Python with PYTHON=...
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CPP = $(shell find kernels sanitize tests -name '*.cc' -o -name '*.h')
# With ccache, `build`, `wheel-test` and `bazel-test` compile each file once between them.
ifeq ($(origin CXX),default)
CXX := $(if $(shell command -v ccache),ccache c++,c++)
endif
export CXX CXXFLAGS
# Bazel's actions run in another locale.
export CCACHE_SLOPPINESS ?= locale
export TF_CPP_MIN_LOG_LEVEL ?= 1

.PHONY: demo test test-quick test-unit oldest-test sanitize bazel-test wheel-test lite-wheel lite-test benchmark benchmark-recall benchmark-ranking benchmark-disk benchmark-quality lint format build clean

# TensorFlow prints notices at its start unless it has both.
demo: export TF_CPP_MIN_LOG_LEVEL = 3
demo: export TF_ENABLE_ONEDNN_OPTS = 0
demo: build
	$(BIN)/python examples/next_token.py

# One process more than there are cores, since many tests wait for a server. NumPy's idle threads
# would spin on those cores.
test: export OPENBLAS_NUM_THREADS ?= 1
test: build $(VENV)/test.installed $(if $(shell command -v micromamba),$(VENV)-s3/ready)
	$(BIN)/python -m pytest --numprocesses $$(($$(nproc) + 1)) --maxprocesses 4 --dist worksteal $(ARGS)

test-quick: export OPENBLAS_NUM_THREADS ?= 1
test-quick: export GTEST_FILTER = -ConvergenceTest.*:RecallTest.*:SamplerTest.*:DiskFaults.*
test-quick: test-unit $(VENV)/test.installed
	$(BIN)/python -m pytest --quiet --numprocesses auto -k 'not remote and not sharded' $(ARGS) \
	  $(patsubst %,tests/test_%.py,table steps losses search public_api)

# Needs GoogleTest, which Debian has as libgmock-dev.
test-unit: build
	$(BIN)/python -m tools.unit_tests

oldest-test: build
	tools/test_oldest.sh $(VENV) --numprocesses 2 --dist worksteal $(ARGS)

# Needs Clang with its sanitizers and libFuzzer, which Debian has as clang and libclang-rt-dev.
export CLANG ?= clang++
SANITIZE_LENGTH ?= 1
sanitize: build
	$(BIN)/python -m sanitize --length $(SANITIZE_LENGTH) $(ARGS)

# BAZEL_TESTS=//tests:all runs every test file.
BAZEL_TESTS ?= //tests:quick
bazel-test: $(VENV)/build.installed $(VENV)/test.installed
	tools/test_bazel.sh $(VENV) $(BAZEL_TESTS)

wheel-test: $(BIN)/uv
	tools/test_wheel.sh $(VENV)

lite-wheel: $(VENV)-lite/ready
	$(VENV)-lite/bin/python -m tools.lite_wheel

lite-test: lite-wheel build $(VENV)/test.installed
	tools/test_lite_wheel.sh $(VENV) $(ARGS)

# These peers do not import beside TensorFlow, so each has its own environment.
PEERS = fbgemm scann rabitq
benchmark: build $(VENV)/benchmark.installed $(PEERS:%=$(VENV)-%/ready)
	$(BIN)/python -m benchmarks $(foreach peer,$(PEERS),--$(peer)-python $(VENV)-$(peer)/bin/python) $(ARGS)

# Trains two tables on the sources in Debian's package linux-source-6.1.
benchmark-recall: build $(VENV)/benchmark.installed $(VENV)-scann/ready
	$(BIN)/python -m benchmarks recall --scann-python $(VENV)-scann/bin/python $(ARGS)

benchmark-ranking: build $(VENV)/benchmark.installed $(VENV)-fbgemm/ready
	$(BIN)/python -m benchmarks ranking ranking-sweep --fbgemm-python $(VENV)-fbgemm/bin/python $(ARGS)

# Needs fio, 35 GB of disk, and the same sources as benchmark-recall.
benchmark-disk: build $(VENV)/benchmark.installed
	$(BIN)/python -m benchmarks disk disk-search $(ARGS)

# Needs the data that docs/quality.md lists, in the folder DATA.
DATA ?= ../shared/data
benchmark-quality: build $(VENV)/benchmark.installed $(VENV)/test.installed $(VENV)-implicit/ready
	$(BIN)/python -m benchmarks recommending words --data $(DATA) \
	  --implicit-python $(VENV)-implicit/bin/python $(ARGS)

# The wheel is for this version of Python, and for any Linux with the sysroot's glibc or a later one.
LITE_PYTHON ?= $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
CONDA_PLATFORM = linux-$(subst x86_,,$(shell uname -m))
$(VENV)-lite/ready:
	@command -v micromamba >/dev/null || { echo "This needs micromamba on the PATH." >&2 && exit 1; }
	micromamba create --quiet --yes --prefix $(abspath $(VENV)-lite) --override-channels \
	  --channel conda-forge python=$(LITE_PYTHON) pip gxx_$(CONDA_PLATFORM)=14 \
	  sysroot_$(CONDA_PLATFORM)=2.28 libgrpc=1.83 libhwy=1.4 'patchelf>=0.19'
	$(VENV)-lite/bin/python -m pip install --quiet --root-user-action ignore --group lite
	@touch $@

# The tests' S3 server and its backups. Without micromamba, they look on the PATH, or are skipped.
export WEED ?= $(abspath $(VENV)-s3/bin/weed)
$(VENV)-s3/ready:
	micromamba create --quiet --yes --prefix $(abspath $(VENV)-s3) --override-channels \
	  --channel conda-forge 'seaweedfs>=4.18' rclone
	@touch $@

$(VENV)-fbgemm/ready:
	$(PYTHON) -m venv $(VENV)-fbgemm
	$(VENV)-fbgemm/bin/python -m pip install --quiet torch==2.13.0 fbgemm-gpu-cpu==1.8.0 numpy
	@touch $@

$(VENV)-implicit/ready:
	$(PYTHON) -m venv $(VENV)-implicit
	$(VENV)-implicit/bin/python -m pip install --quiet implicit==0.7.3
	@touch $@

$(VENV)-scann/ready:
	$(PYTHON) -m venv $(VENV)-scann
	$(VENV)-scann/bin/python -m pip install --quiet scann==1.4.2
	@touch $@

$(VENV)-rabitq/ready:
	$(PYTHON) -m venv $(VENV)-rabitq
	$(VENV)-rabitq/bin/python -m pip install --quiet rabitqlib==0.9.0 numpy
	@touch $@

lint: CXXFLAGS = -Werror
lint: build $(VENV)/lint.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run -Werror $(CPP)

format: $(VENV)/lint.installed
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CPP)

# Builds in place, and puts the checkout on the environment's path.
build: $(VENV)/build.installed
	$(BIN)/python setup.py --quiet build_ext --inplace
	@$(BIN)/python -c 'import os, sysconfig; \
	  print(os.getcwd(), file=open(sysconfig.get_path("purelib") + "/carls_ops.pth", "w"))'
	@printf '#!/bin/sh\nexec "%s" -m carls_ops "$$@"\n' $(abspath $(BIN))/python > $(BIN)/carls-ops
	@chmod +x $(BIN)/carls-ops

# Installs one of the dependency groups in pyproject.toml. Where Python may not write bytecode, each
# of the tests' many processes would otherwise compile TensorFlow's sources again.
$(VENV)/%.installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --group $*
	@touch $@

# uv links packages from its cache, so each further environment with TensorFlow takes seconds.
$(BIN)/uv:
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'uv>=0.8'

clean:
	rm -rf build dist carls_lite/*.so carls_lite/_build.py
	find carls_ops \( -name '*_pb2.py*' -o -name '*.proto' \) -delete
