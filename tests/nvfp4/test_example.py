import runpy
from functools import partial

import pytest
import torch

from dropin.project import ROOT


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.slow
def test_quantising_a_language_model_moves_its_perplexity_a_little(nvfp4, device, calibrated):
    transformers = pytest.importorskip("transformers")
    example = runpy.run_path(str(ROOT / "examples/quantize_language_model.py"))
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, initializer_range=0.2, **sizes)
    model, windows = (
        transformers.LlamaForCausalLM(config).to(device).bfloat16(),
        torch.randint(50, (1, 64), device=device),
    )

    before = example["perplexity"](model, windows)
    input_scales = example["calibrate"](model, windows) if calibrated else {}
    quantized = example["quantized"](model, nvfp4.NVFP4Linear.from_linear, input_scales)
    in_torch = example["quantized"](model, partial(example["ReferenceLinear"], nvfp4.reference), input_scales)

    layers = [module for module in quantized.modules() if isinstance(module, nvfp4.NVFP4Linear)]
    assert len(layers) == 7 and all((layer.input_global_scale_bits is not None) == calibrated for layer in layers)
    after = example["perplexity"](quantized, windows)
    assert 0 < abs(after / before - 1) < 0.15
    assert example["perplexity"](in_torch, windows) == pytest.approx(after, rel=0.01)
