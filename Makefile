# Each target sets up the environment that it needs, under .venv*/.
PYTHON ?= python3
OLDEST_JAX := 0.7.2
COLAB := jax==$(OLDEST_JAX) 'numpy==2.1.*' ipython==7.34.0 flax==0.11.2 keras==3.13.2
PYTHON_3_13 ?= $(or $(lastword $(wildcard $(HOME)/.pyenv/versions/3.13*/bin/python)),3.13)
PYTEST := -m pytest -n 2 --dist worksteal
QUICK := -m 'not slow'
LONG := slow
GPU_COMPILER_JAX := 0.10.2
# Many tests start a process, and without bytecode each would compile JAX's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo finetune test test-long lint test-oldest test-newest test-models test-gpu-compiler
.PHONY: test-tpu gpu-report soak bench bench-files bench-finetune bench-machine peers

demo: .venv/examples
	.venv/bin/python -m examples.demo $(ARGS)

finetune: .venv/examples
	.venv/bin/python -m examples.finetune $(ARGS)

test: .venv/test
	.venv/bin/python $(PYTEST) $(QUICK) $(ARGS)

test-long: .venv/test
	.venv/bin/python $(PYTEST) -m '$(LONG)' $(ARGS)

lint: .venv/lint
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# Each also runs in one of the two special modes, so that no run merely repeats another.
test-oldest: MODE = --always-spill
test-newest: MODE = --rehearse
test-oldest test-newest: test-%: .venv-%/ready
	.venv-$*/bin/python $(PYTEST) -m 'every_jax or not slow' $(MODE) $(ARGS)

test-models: .venv-models/ready
	$(<D)/bin/python $(PYTEST) -m model_zoo $(ARGS)

test-gpu-compiler: .venv-gpu-compiler/ready
	JAX_PLATFORMS=cpu XLA_FLAGS=--xla_gpu_enable_cub_radix_sort=false \
		$(<D)/bin/python -m pytest --confcutdir=tests/gpu tests/gpu

# For a machine with a GPU, where `pip install '.[test]'` has been run. It uses no network.
gpu-report:
	$(PYTHON) -m benchmarks.gpu_report $(ARGS)

# libtpu looks for a cloud metadata server, so it is told not to and is given no network.
test-tpu: .venv-tpu-oldest/ready .venv-tpu-newest/ready
	for env in $(^D); do \
		TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=v5litepod-4 TPU_WORKER_HOSTNAMES=localhost \
		JAX_PLATFORMS=cpu TPU_LOG_DIR=disabled \
		tests/isolated $$env/bin/python -m pytest --confcutdir=tests/tpu tests/tpu || exit; \
	done

soak: .venv/test
	HYPOTHESIS_PROFILE=soak .venv/bin/python $(PYTEST) tests/test_model.py tests/test_views.py \
		tests/test_files.py tests/test_gguf.py tests/test_rules.py tests/test_programs.py \
		tests/test_combinations.py tests/test_scheduling.py

bench: .venv/examples .venv/plot
	.venv/bin/python -m benchmarks $(ARGS)

bench-files: .venv/test
	.venv/bin/python -m benchmarks.files $(ARGS)

bench-finetune: .venv/examples
	.venv/bin/python -m benchmarks.finetune $(ARGS)

bench-machine: .venv/test
	.venv/bin/python -m benchmarks.machine $(ARGS)

peers: .venv/peers

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/examples .venv/test .venv/plot .venv/peers .venv/lint: pyproject.toml | .venv/pyvenv.cfg
	.venv/bin/pip install --quiet --editable '.[$(@F)]'
	touch $@

.venv-uv/bin/uv:
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv

.venv-oldest/ready: PACKAGES = '.[test]' $(COLAB)
# torchax 0.0.13 does not import on PyTorch 2.13.
.venv-models/ready: PACKAGES = '.[test]' $(COLAB) keras-hub==0.26.0 torch==2.11.0 torchax==0.0.13 \
	transformers peft
.venv-newest/ready: PACKAGES = '.[test]'
.venv-gpu-compiler/ready: PACKAGES = . pytest jax==$(GPU_COMPILER_JAX) nvidia-cuda-nvcc-cu12 \
	jax-cuda12-pjrt==$(GPU_COMPILER_JAX) jax-cuda12-plugin==$(GPU_COMPILER_JAX)
.venv-tpu-oldest/ready: PACKAGES = . pytest 'jax[tpu]==$(OLDEST_JAX)'
.venv-tpu-newest/ready: PACKAGES = . pytest 'jax[tpu]'
BASE = $(PYTHON_3_13)
.venv-gpu-compiler/ready .venv-tpu-oldest/ready: BASE = .venv-uv/bin/python

.venv-%/ready: pyproject.toml Makefile | .venv-uv/bin/uv
	.venv-uv/bin/uv venv --quiet --clear --python $(BASE) $(@D)
	UV_NATIVE_TLS=1 .venv-uv/bin/uv pip install --quiet --python $(@D) --editable $(PACKAGES)
	touch $@
