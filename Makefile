# Each target sets up all that it needs. `make PYTHON=python3.12 ...` selects the interpreter.
export PYTHON ?= python3
# uv installs no bytecode, so without caching it each of the many processes that tests start would compile its imports.
unexport PYTHONDONTWRITEBYTECODE

BUILD_INPUTS := pyproject.toml CMakeLists.txt scripts/make-env server/native $(wildcard server/native/*)
# A file's tests share their workers, so they stay in one process. By default, the files with the fewest tests would
# run last. They include the slowest, so one process would wait for the other.
IN_PARALLEL := --numprocesses 2 --dist loadfile --no-loadscope-reorder
CHAOS := tests/resilience/test_chaos.py
FOLDER_ARG := $(if $(FOLDER),"$(FOLDER)")

.PHONY: demo wheel test test-oldest test-long test-frameworks test-asan test-deploy chaos race figures docs lint protos check-protos clean

demo: .venv-demo/ready
	.venv-demo/bin/feedline demo $(FOLDER_ARG)

wheel:
	scripts/system-packages kernel
	scripts/system-packages venv
	scripts/wheel

test: .venv/ready
	scripts/seaweedfs
	.venv/bin/pytest $(IN_PARALLEL)

test-oldest: .venv-oldest/ready
	scripts/seaweedfs
	.venv-oldest/bin/pytest $(IN_PARALLEL)

# The limit on stalls under chaos needs an idle machine, so those tests run alone.
test-long: .venv/ready .venv-java/ready
	scripts/system-packages fashion-mnist
	scripts/system-packages ffmpeg
	scripts/system-packages java
	scripts/seaweedfs
	.venv/bin/pytest -m long $(IN_PARALLEL) --ignore $(CHAOS)
	$(MAKE) chaos
	$(MAKE) test-frameworks

test-frameworks: .venv-frameworks/ready .venv-mindspore/ready
	scripts/system-packages espeak
	.venv-frameworks/bin/pytest -m long $(IN_PARALLEL) tests/frameworks

test-asan: .venv-asan/ready
	scripts/test-asan .venv-asan

test-deploy: .venv/ready
	scripts/test-deploy .venv

chaos: .venv/ready
	scripts/seaweedfs
	.venv/bin/pytest -m long -s $(CHAOS)

race: .venv-race/ready
	.venv-race/bin/python benchmarks/race.py $(FOLDER_ARG) $(ARGS)

figures: .venv/ready .venv-race/ready
	scripts/system-packages fashion-mnist
	scripts/system-packages ffmpeg
	scripts/seaweedfs
	scripts/figures $(FOLDER_ARG) $(if $(TOKENIZER),"$(TOKENIZER)") $(ARGS)

docs: .venv-docs/ready
	.venv-docs/bin/mkdocs build --strict

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

protos: .venv-protos/ready
	scripts/stubs write .venv-protos

check-protos: .venv-protos/ready
	scripts/stubs check .venv-protos

clean:
	rm -rf .venv .venv-* build dist site

.venv-demo/ready: $(BUILD_INPUTS)
	scripts/system-packages kernel
	scripts/make-env $(@D) --editable '.[server]'

.venv/ready: $(BUILD_INPUTS)
	scripts/system-packages kernel
	FEEDLINE_REQUIRE_KERNEL=1 scripts/make-env $(@D) --editable '.[dev]'

.venv-race/ready: $(BUILD_INPUTS)
	scripts/system-packages kernel
	FEEDLINE_REQUIRE_KERNEL=1 scripts/make-env $(@D) --editable '.[server]' psutil torch torchvision tensorflow-cpu \
		nvidia-dali-cuda120 grain spdl simplejpeg opencv-python-headless

# The reference is generated from the Python code alone, so the kernel is not built.
.venv-docs/ready: pyproject.toml scripts/make-env
	SKBUILD_WHEEL_CMAKE=false scripts/make-env $(@D) --editable '.[docs]'

.venv-frameworks/ready: $(BUILD_INPUTS)
	scripts/make-env $(@D) --editable '.[dev,huggingface]' jax lightning optax

# MindSpore allows NumPy 2, but parts of it are compiled against NumPy 1.
.venv-mindspore/ready: $(BUILD_INPUTS)
	scripts/make-env $(@D) --editable . $(foreach name,mindspore numpy<2,'$(name); python_version < "3.13"')

# The Java example's test takes only Arrow's jars from this.
.venv-java/ready: scripts/make-env
	scripts/make-env $(@D) --no-deps pyspark==4.0.1

.venv-oldest/ready: $(BUILD_INPUTS) scripts/oldest-versions
	scripts/system-packages kernel
	mkdir -p $(@D) && $(PYTHON) scripts/oldest-versions > $(@D)/pins.txt
	FEEDLINE_REQUIRE_KERNEL=1 scripts/make-env $(@D) --constraint $(@D)/pins.txt --editable '.[dev]'

# Not editable, so that no other build of the kernel is on this environment's path.
.venv-asan/ready: $(BUILD_INPUTS)
	scripts/system-packages kernel
	FEEDLINE_REQUIRE_KERNEL=1 SKBUILD_CMAKE_DEFINE=FEEDLINE_SANITIZE=ON SKBUILD_CMAKE_BUILD_TYPE=RelWithDebInfo \
		SKBUILD_INSTALL_STRIP=false scripts/make-env $(@D) . pillow xxhash soundfile av pytest pytest-timeout

# Stubs from later versions refuse protobuf 6.31, which TensorFlow accepts.
.venv-protos/ready: Makefile
	scripts/make-env $(@D) grpcio-tools==1.80.1
