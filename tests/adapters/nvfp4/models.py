"""Tiny models, and their comparison with stock models that hold the decoded weights."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from ...nvfp4.checkpoint_tools import FILES, decoded, distance
from ...nvfp4.products import counting_products

transformers = pytest.importorskip("transformers", minversion="5.27.1")
load = transformers.AutoModelForCausalLM.from_pretrained

MODELOPT = FILES / "modelopt_llama"
UP = "model.layers.0.mlp.up_proj"
SIZES = {
    "vocab_size": 40,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.1,
}


def saved(folder, kind="llama", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder)
    return folder


def layers_of(nvfp4, model):
    return {name: module for name, module in model.named_modules() if isinstance(module, nvfp4.NVFP4Linear)}


def logits_of(model):
    """Of a padded batch, in which each layer has its own product, and of one token, for which they share."""
    tokens = torch.tensor([[0, 0, 3, 7], [5, 1, 6, 2]], device=model.device)
    with torch.no_grad():
        batch = model(tokens, attention_mask=(tokens > 0).long()).logits[tokens > 0]
        return torch.cat([batch, model(tokens[1:, :1]).logits[0]])


def assert_computes_as_stock(nvfp4, model, products):
    """It may err twice as much as the stock model does in its dtype."""
    config = copy.deepcopy(model.config)
    del config.quantization_config
    stock = type(model)(config).to(model.device).eval()
    weights = {f"{name}.weight": decoded(nvfp4, layer) for name, layer in layers_of(nvfp4, model).items()}
    assert not stock.load_state_dict(model.state_dict() | weights, strict=False).missing_keys
    expected = logits_of(stock)
    with counting_products(nvfp4) as ran:
        actual = logits_of(model)
    assert len(ran) == len(layers_of(nvfp4, model)) + products
    assert distance(actual, expected) < 2 * distance(logits_of(stock.to(model.dtype)), expected)


def assert_same_state(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def edited(source, folder, tensors=None, **settings):
    """A copy in one file. None removes a tensor."""
    state = {key: tensor for file in source.glob("*.safetensors") for key, tensor in load_file(file).items()}
    state = {key: tensor for key, tensor in (state | (tensors or {})).items() if tensor is not None}
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] |= settings
    folder.mkdir(exist_ok=True)
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def written_by_compressed_tensors(model, folder, scheme, ignore=("lm_head",)):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    apply_quantization_config(model, QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=list(ignore)))
    for layer in (module for module in model.modules() if hasattr(module, "quantization_scheme")):
        groups, scale = layer.weight.data.float().view(*layer.weight_scale.shape, -1), None
        if hasattr(layer, "weight_global_scale"):
            scale = layer.weight_global_scale.data = generate_gparam(groups.min(), groups.max())
        if hasattr(layer, "input_global_scale"):
            layer.input_global_scale.data.fill_(301.7)
        numbers = layer.quantization_scheme.weights
        layer.weight_scale.data.copy_(calculate_qparams(groups.amin(2), groups.amax(2), numbers, scale)[0])
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size="6KB")
    compressor.update_config(folder)
    return folder
