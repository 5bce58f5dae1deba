PYTHON ?= python3
VENV ?= .venv
# torch and Triton for a new environment. With none, it borrows those of $(PYTHON), or else gets torch 2.13.0.
PINS ?=
# On a GPU, a test worker needs up to 14 GB of its memory.
WORKERS ?= auto
ARGS ?=
# The folders of tests/frameworks to run, and where their environments are kept.
FRAMEWORKS ?= $(patsubst tests/frameworks/%/requirements.txt,%,$(wildcard tests/frameworks/*/requirements.txt))
FRAMEWORK_VENVS ?= .venv-frameworks
# The cards whose code `test-as-others` runs on this one.
ARCHITECTURES ?= sm80 sm86 sm89

# The README's cases, as regular expressions.
CHARTED := prefill-h.* sparse-b(2|128)-h128-d576-k2048 sparse-.*k128.* dense-b128-.*k varlen-.*-kv32-d128
CHARTED += (qwen|llama)-(b.*k|ragged|ragged-fp8) (forward|train)-.* block-mean topk-mask
CHARTED += m(1|16)-n28672-.* m(256|35328|32760)-.* prefill-8x2048-d6144 decode-b(1|256)-d6144
CHARTED += moe-.* logits-.* topk-(prefill|decode)-.*

BIN := $(VENV)/bin
READY := $(VENV)/installed
PYTEST := $(BIN)/pytest --numprocesses $(WORKERS) --maxprocesses 8 --dist worksteal

.PHONY: check test test-slow test-as-others test-frameworks bench chart overhead build sync lint clean

check: build
	$(BIN)/dropin check $(ARGS)

test: $(READY)
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: $(READY)
	$(PYTEST) -m slow $(ARGS)

test-as-others: $(ARCHITECTURES:%=test-as-%)

test-as-sm%: $(READY)
	TRITON_OVERRIDE_ARCH=sm$* $(PYTEST) $(ARGS)

test-frameworks: $(FRAMEWORKS:%=test-framework-%)

# In the interpreter, even where there is a GPU.
test-framework-%: $(FRAMEWORK_VENVS)/%/installed
	CUDA_VISIBLE_DEVICES= $(FRAMEWORK_VENVS)/$*/bin/pytest tests/frameworks/$* $(ARGS)

bench: $(READY)
	$(BIN)/dropin bench $(ARGS)

chart: $(READY)
	$(BIN)/dropin bench '/($(subst $() ,|,$(CHARTED)))$$' --chart docs/speed.svg $(ARGS)

overhead: $(READY)
	$(BIN)/dropin overhead $(ARGS)

build: $(READY)
	$(BIN)/dropin build

sync:
	for package in $(dir $(wildcard kernels/*/torch-ext/*/__init__.py)); do \
		rm -rf $${package}_runtime && mkdir $${package}_runtime && cp runtime/*.py $${package}_runtime; \
	done

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

clean:
	rm -rf build kernels/*/build

$(READY): pyproject.toml
	$(PYTHON) tools/make_venv.py $(VENV) $(PINS)
	touch $@

.PRECIOUS: $(FRAMEWORK_VENVS)/%/installed
$(FRAMEWORK_VENVS)/%/installed: tests/frameworks/%/requirements.txt pyproject.toml
	$(PYTHON) tools/make_venv.py $(@D) --requirement $<
	touch $@
