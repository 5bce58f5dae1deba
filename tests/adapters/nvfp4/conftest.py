"""The adapter, installed for each test."""

import pytest

import dropin

from ..observing import logged


@pytest.fixture(autouse=True)
def nvfp4(load_kernel, monkeypatch):
    """Installed for one test."""
    from transformers.quantizers import AutoHfQuantizer

    from dropin.adapters.transformers.nvfp4 import assembly, registration, rounding, saving, stored, stored_experts

    # For a model on a GPU, Transformers would fetch its own default kernels from the Hub.
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda *_, **__: None)
    for module in (assembly, rounding, saving, stored, stored_experts):
        monkeypatch.setattr(module, "load", load_kernel)
    for name in ("supports_quant_method", "merge_quantization_configs"):
        monkeypatch.setattr(AutoHfQuantizer, name, vars(AutoHfQuantizer)[name])
    registration.register.cache_clear()
    dropin.install("transformers")
    yield load_kernel("nvfp4")
    registration.register.cache_clear()


@pytest.fixture
def warnings():
    with logged() as lines:
        yield lambda: "\n".join(line for line in lines if line.startswith("WARNING"))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    from .models import saved  # not on import, where its skip would be an error

    return saved(tmp_path_factory.mktemp("llama"), attention_bias=True, tie_word_embeddings=True)
