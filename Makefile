# Each target sets up its own virtual environment, and again when the dependencies change.
PYTHON ?= python3
TORCH := $(shell grep '^torch==' constraints.txt)
SOURCE := shardwright executor planner costmodel $(wildcard benchmarks examples)
# Apart, for the fp8 tests alone: transformers imports torchao wherever it finds it, which is slow.
INSTALL_FP8 = $(@D)/bin/python -m pip install --quiet --no-deps --upgrade --target $(@D)/fp8 \
	$(shell grep '^torchao==' constraints.txt)

.PHONY: test test-slow demo clean

test: .venv-test/installed
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy $(SOURCE)
	.venv-test/bin/lint-imports
	.venv-test/bin/pytest -m 'not slow' -n 2 --dist loadfile

test-slow: .venv-test/installed
	.venv-test/bin/pytest -m slow

# Starts a Slurm of its own. Needs root, and Debian's slurmctld, slurmd, slurm-client and munge.
.PHONY: test-slurm
test-slurm: .venv-test/installed
	.venv-test/bin/pytest tests/slurm

# The parsers of torchtitan and Megatron-LM read what `plan --for` prints.
.PHONY: test-frameworks
test-frameworks: .venv-test/installed .venv-frameworks/installed
	FRAMEWORKS_PYTHON=$(CURDIR)/.venv-frameworks/bin/python .venv-test/bin/pytest tests/frameworks

.venv-frameworks/installed: tests/frameworks/requirements.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet $(TORCH) torchdata 'datasets<4.8' tokenizers safetensors tyro \
		tensorboard einops pillow spmd_types==0.2.3 torch_checkpointing==0.1.1 triton
	$(@D)/bin/pip install --quiet --no-deps --only-binary :all: --python-version 3.12 \
		--ignore-requires-python --requirement $< \
		--target "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')"
	touch $@

# The core tests at both ends of setup.cfg's ranges. pip itself picks the highest versions.
.PHONY: test-versions
test-versions: .venv-lowest/installed .venv-highest/installed
	.venv-lowest/bin/pytest @tests/core.txt
	.venv-highest/bin/pytest @tests/core.txt

RANGES := $(shell grep -E '^ +(torch|transformers)>=' setup.cfg)
.venv-lowest/installed: WANTED := $(shell echo '$(RANGES)' | sed -E 's/>=/==/g; s/,<[0-9.]+//g')
.venv-highest/installed: WANTED := $(RANGES:%='%')
.venv-lowest/installed .venv-highest/installed: setup.cfg
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --upgrade $(WANTED) pytest cloudpickle peft --editable '.[hf]'
	$(INSTALL_FP8)
	touch $@

# On a machine with a GPU. GPU_PYTHON names a Python that needs no set-up; see docs/testing.md.
.PHONY: test-gpu
test-gpu: $(if $(GPU_PYTHON),,.venv-gpu/installed)
	$(or $(GPU_PYTHON),.venv-gpu/bin/python) -m benchmarks.gpu $(PLAN:%=--plan %)

# It takes the machine's own torch, which suits its driver.
.venv-gpu/installed: setup.cfg
	@nvidia-smi -L || { echo 'error: this machine has no GPU, so nothing ran.' >&2; exit 1; }
	$(PYTHON) -m venv --system-site-packages $(@D)
	$(@D)/bin/python -m pip install --quiet pytest cloudpickle --editable .
	$(INSTALL_FP8)
	touch $@

demo: .venv-demo/installed
	.venv-demo/bin/shardwright plan examples/tiny_gpt.py --cluster 2xcpu
	.venv-demo/bin/shardwright verify examples/tiny_gpt.py --devices 2
	rm -rf build/demo
	.venv-demo/bin/shardwright train examples/tiny_gpt.py --devices 2 --steps 60 --out build/demo

clean:
	rm -rf .venv-* build dist *.egg-info .*_cache

.venv-test/installed: EXTRAS := [test]
.venv-test/installed .venv-demo/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --constraint constraints.txt $(TORCH) --editable '.$(EXTRAS)'
	$(if $(EXTRAS),$(INSTALL_FP8))
	touch $@
