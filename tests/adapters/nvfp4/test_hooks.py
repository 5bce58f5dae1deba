"""How the adapter meets Transformers: installing, compiling, and its own NVFP4 quantiser."""

import copy
import sys

import pytest
import torch

import dropin

from ...harness.processes import output_of
from ...nvfp4.products import counting_products
from .models import (
    load,
    logits_of,
    transformers,
)


@pytest.mark.slow
def test_generating_with_a_static_cache_compiles_whole(nvfp4, llama, device):
    model = copy.deepcopy(load(llama, quantization_config=dropin.NVFP4Config(), dtype=torch.float32))
    tokens, options = torch.tensor([[5, 1, 6]], device=device), {"output_logits": True, "return_dict_in_generate": True}
    options |= {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    with counting_products(nvfp4) as products:
        expected = model.generate(tokens, **options)
    assert len(products) == 7 + 3 * 4

    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    config = transformers.CompileConfig(
        fullgraph=True, **{} if device == "cuda" else {"backend": "aot_eager", "mode": None}
    )
    config._compile_all_devices = True
    with counting_products(nvfp4) as compiled_products:
        actual = model.generate(tokens, cache_implementation="static", compile_config=config, **options)
    assert compiled_products[:11] == products[:11]  # later steps may be replays
    assert counters["stats"]["unique_graphs"] == 1 and not counters["inductor"]["cudagraph_skips"]
    torch.testing.assert_close(actual.logits, expected.logits)


@pytest.mark.slow
def test_transformers_own_quantizer_runs_on_this_kernel(nvfp4, llama, device, monkeypatch):
    from transformers.integrations import hub_kernels
    from transformers.integrations import nvfp4 as integration
    from transformers.quantizers.quantizer_nvfp4 import NVFP4HfQuantizer

    monkeypatch.setitem(hub_kernels._KERNEL_MODULE_MAPPING, "nvfp4", nvfp4)
    monkeypatch.setattr(integration, "load_nvfp4_kernel", integration.load_nvfp4_kernel.__wrapped__)
    # All that this check leaves behind is the device, and it refuses any but Blackwell.
    monkeypatch.setattr(NVFP4HfQuantizer, "validate_environment", lambda *_, **__: None)
    monkeypatch.setattr(NVFP4HfQuantizer, "quantization_device", torch.device(device), raising=False)
    theirs = load(llama, quantization_config=transformers.NVFP4Config(), device_map=device)
    ours = load(llama, quantization_config=dropin.NVFP4Config([".*self_attn"]))  # theirs leaves layers with a bias
    with counting_products(nvfp4) as products:
        assert torch.equal(logits_of(theirs), logits_of(ours))
    assert len(products) == 3 + 3 + 3 + 2


@pytest.mark.host
def test_only_naming_transformers_changes_it():
    script = """
import dropin, sys
dropin.install()
assert not {"torch", "transformers"} & sys.modules.keys()
dropin.NVFP4Config()
from transformers.quantizers import AutoHfQuantizer
for names in (), ("transformers",), ("transformers", "nvfp4"):
    dropin.install(*names)
    print(AutoHfQuantizer.supports_quant_method({"quant_method": "modelopt"}))
"""
    assert output_of("-c", script).split() == ["False", "True", "True"]


def test_without_transformers_there_is_no_config(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("dropin.adapters.transformers.nvfp4")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert not hasattr(dropin, "NVFP4Config")
    with pytest.raises(AttributeError, match="pip install 'transformers"):
        dropin.NVFP4Config()
