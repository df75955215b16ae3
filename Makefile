# Each target sets up the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell nproc)
TESTS ?= tests
PROMPT ?= Why is the sky blue?

BIN := $(VENV)/bin
# make installs nothing while the environment is newer than these.
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find ffi csrc -type f)
TEST_EXTRAS := $(VENV)/.extra-test $(VENV)/.extra-serve
# Kernel parameters over 4 KB need driver 530, and CUDA 13 needs driver 580.
CUDA := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | \
  awk -F. '/^[0-9]+\./ { print ($$1 < 530 ? "old" : $$1 < 580 ? "[cuda12]" : "[cuda13]"); exit }')
OLD_DRIVER := NVIDIA's driver is older than 530, which kernel parameters over 4 KB need. Upgrade it, or pass \
  CUDA= for the CPU, or CUDA='[cuda12]' for steps of up to 509 arrays
CPP_FILES := $(shell find benchmarks ffi csrc tests -name '*.cc' -o -name '*.h' -o -name '*.cu')

# Through the environment, so that the shell never reads the prompt as code.
override PROMPT := $(value PROMPT)
export PROMPT

# Compiling dominates, so the tests' processes share one device and one kernel cache.
SHARED = cache=$$(mktemp -d); trap 'rm -r "$$cache"' EXIT; \
  export JAX_MPK_CACHE_DIR=$${JAX_MPK_CACHE_DIR:-$$cache} XLA_PYTHON_CLIENT_PREALLOCATE=false;
# A file's tests share their fixtures and compiled steps, so each file stays in one process.
PYTEST = $(BIN)/pytest --numprocesses $(JOBS) --dist loadfile
WITH_ASIDE = PYTHONPATH=$(abspath $(VENV))/$(1) $(BIN)/pytest --disable-plugin-autoload
# For what transformers 5 no longer has: Flax models, and the first reading of older tokenizer files.
WITH_TRANSFORMERS_4 = $(call WITH_ASIDE,transformers-4) \
  -k transformers tests/parity/test_parity_libraries.py tests/models/test_tokens_against_transformers.py

.PHONY: demo test test-backend test-slow test-transformers-4 lint

demo: $(VENV)/.package
	@$(BIN)/jax-mpk generate -- "$$PROMPT"

test: $(VENV)/.package $(TEST_EXTRAS) $(VENV)/xla-gpu
	$(SHARED) $(PYTEST) $(TESTS)

test-backend: $(VENV)/.package $(TEST_EXTRAS)
	$(SHARED) seq $(JOBS) | xargs -P0 -I{} $(BIN)/pytest -q -m 'backend and not slow' --shard {}/$(JOBS)

test-slow: $(VENV)/.package $(TEST_EXTRAS) $(VENV)/xla-gpu $(VENV)/.extra-reference $(VENV)/transformers-4 \
  $(VENV)/draft-makers $(VENV)/.clients $(VENV)/tunix $(VENV)/templates
	$(SHARED) $(PYTEST) -m slow
	$(SHARED) $(WITH_TRANSFORMERS_4) -m slow
	$(SHARED) $(call WITH_ASIDE,draft-makers) -m slow tests/models/test_drafts_against_makers.py
	$(SHARED) $(call WITH_ASIDE,tunix) -m slow tests/generation/test_tunix.py
	$(SHARED) $(call WITH_ASIDE,templates) -m slow tests/generation/test_call_templates.py

test-transformers-4: $(VENV)/.package $(TEST_EXTRAS) $(VENV)/.extra-reference $(VENV)/transformers-4
	$(SHARED) $(WITH_TRANSFORMERS_4)

lint: $(VENV)/.extra-lint $(VENV)/.extra-serve
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy jax_mpk models examples ffi
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# For the sake of models/, scikit-build-core puts the checkout's parent on sys.path. Nothing there is ours.
$(VENV)/.package: $(BUILD_INPUTS) | $(BIN)/python
	$(if $(filter old,$(CUDA)),$(error $(OLD_DRIVER)))
	$(BIN)/python -m pip install --quiet --editable '.$(CUDA)'
	@for paths in $(VENV)/lib/*/site-packages/*jax_mpk.pth; do \
	  grep -vxF "$$(dirname "$$(pwd -P)")" "$$paths" > $@.txt && mv $@.txt "$$paths"; done
	@touch $@

# Reads the extra's list itself, because `pip install .[extra]` would build the library again.
$(VENV)/.extra-%: pyproject.toml | $(VENV)/.package
	$(BIN)/python -c "import tomllib; project = tomllib.load(open('$<', 'rb'))['project']; \
	  print(*project['optional-dependencies']['$*'], sep='\n')" > $@.txt
	$(BIN)/python -m pip install --quiet --no-compile --requirement $@.txt
	@touch $@

# XLA's compiler for GPUs, which tests run without one. It lies aside, or every process would look for a GPU.
$(VENV)/xla-gpu: $(VENV)/.package
	rm -rf $@ $@.partial
	version=$$($(BIN)/python -c 'import jaxlib.version as v; print(v.__version__)'); \
	  $(BIN)/python -m pip install --quiet --no-deps --target $@.partial \
	  jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version 'nvidia-cuda-nvcc==13.*' 'nvidia-nvvm==13.*'
	mv $@.partial $@

# The oldest NVRTC of the test extra refuses some code that later ones take.
$(VENV)/.oldest-nvrtc: $(VENV)/.extra-test
	$(BIN)/python -m pip install --quiet 'nvidia-cuda-nvrtc==13.0.*' 'nvidia-nvjitlink==13.0.*'
	@touch $@

# It lies aside with the older libraries that it needs, since the reference is transformers 5.
$(VENV)/transformers-4: | $(VENV)/.package
	rm -rf $@.partial
	$(BIN)/python -m pip install --quiet --no-deps --target $@.partial \
	  'transformers==4.57.*' 'huggingface_hub<1' 'tokenizers==0.22.*'
	$(BIN)/python -m pip install --quiet --target $@.partial requests
	mv $@.partial $@

# The PyTorch code of the drafts' makers. It lies aside, since speculators needs an older transformers.
$(VENV)/draft-makers: | $(VENV)/.package
	rm -rf $@.partial
	$(BIN)/python -m pip install --quiet --no-compile --target $@.partial datasets loguru psutil pydantic-settings
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --target $@.partial \
	  dflash==0.1.0 speculators==0.9.0 hs-connectors==0.9.0 'transformers==5.19.*'
	mv $@.partial $@

# The clients that the server is tried with. They have an environment of their own, which sees this one's PyTorch.
$(VENV)/.clients: | $(VENV)/.extra-reference
	$(BIN)/python -m venv --clear $(VENV)/clients
	packages='import site; print(site.getsitepackages()[0])'; \
	  $(BIN)/python -c "$$packages" > "$$($(VENV)/clients/bin/python -c "$$packages")/outer.pth"
	$(VENV)/clients/bin/python -m pip install --quiet --no-compile 'openai==3.77.*' 'openai-agents==0.30.*' \
	  'anthropic==2.25.*' 'pydantic-ai-slim[openai,anthropic]==2.85.*' 'langchain-openai==1.8.*' \
	  'guidellm==0.8.*' 'lm-eval[api,hf]==0.4.*'
	@touch $@

# It lies aside with just what it imports, since it asks for an older safetensors than the reference has.
$(VENV)/tunix: | $(VENV)/.package
	rm -rf $@.partial
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --target $@.partial google-tunix==0.1.7 \
	  google-metrax clu wrapt tensorboardX jaxtyping wadler-lindig perfetto einops pillow pandas python-dateutil six
	mv $@.partial $@

# trl ships many families' chat templates, which is all that the tests take from it.
$(VENV)/templates: | $(VENV)/.package
	rm -rf $@.partial
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --target $@.partial trl==1.21.0
	mv $@.partial $@
