"""Checkpoints that are already in NVFP4, through `from_pretrained`."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import dropin

from ...nvfp4.checkpoint_files.write import probe
from ...nvfp4.checkpoint_tools import FILES, decoded, distance
from ...nvfp4.products import counting_products
from .models import (
    MODELOPT,
    UP,
    assert_computes_as_stock,
    assert_same_state,
    edited,
    layers_of,
    load,
    logits_of,
    transformers,
    written_by_compressed_tensors,
)


def without_dropin(folder, dequantize=True):
    """Passing Transformers' own config gives the checkpoint to compressed-tensors."""
    pytest.importorskip("compressed_tensors")
    options = {"quantization_config": transformers.CompressedTensorsConfig(dequantize=dequantize)}
    with pytest.warns(UserWarning, match="already has a `quantization_config`"):
        model, report = load(folder, output_loading_info=True, **options)
    assert not report["missing_keys"]
    return model


def assert_holds_weights_of(nvfp4, model, plain):
    for name, layer in layers_of(nvfp4, model).items():
        weight = plain.get_submodule(name).weight
        torch.testing.assert_close(decoded(nvfp4, layer).cpu(), weight.float(), rtol=2**-7, atol=0)


def test_a_checkpoint_of_modelopt(nvfp4, tmp_path, warnings):
    model, report = load(MODELOPT, output_loading_info=True)
    assert not any(report.values()) and "kv_cache_scheme is not used" in warnings()
    layers = layers_of(nvfp4, model)
    assert len(layers) == 7 and all(layer.input_global_scale_bits is not None for layer in layers.values())
    expected = load_file(FILES / "products.safetensors")[f"modelopt_llama/{UP}"]
    assert distance(probe(32) @ decoded(nvfp4, layers[UP]).cpu().T, expected) < 1e-6
    model.save_pretrained(tmp_path)
    assert_same_state(load(tmp_path), model)
    assert_same_state(load(tmp_path, config=model.config), model)


@pytest.mark.slow
def test_modelopt_without_its_input_scales_or_its_config(nvfp4, tmp_path):
    model = load(MODELOPT, quantization_config=dropin.NVFP4Config(weight_only=True), dtype=torch.float16)
    assert_computes_as_stock(nvfp4, model, products=4)
    folder = shutil.copytree(MODELOPT, tmp_path / "older")
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    assert_same_state(load(folder, quantization_config=dropin.NVFP4Config()), load(MODELOPT))


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["NVFP4", "NVFP4A16"])
def test_compressed_tensors_both_ways(nvfp4, llama, device, tmp_path, scheme):
    folder = written_by_compressed_tensors(load(llama), tmp_path / "theirs", scheme, ["lm_head", "re:.*k_proj"])
    model = load(folder, device_map=device)
    layers = layers_of(nvfp4, model)
    assert len(layers) == 6 and (layers[UP].input_global_scale_bits is not None) == (scheme == "NVFP4")
    assert_holds_weights_of(nvfp4, model, without_dropin(folder))
    assert_computes_as_stock(nvfp4, load(folder, quantization_config=dropin.NVFP4Config(weight_only=True)), products=4)

    model.save_pretrained(tmp_path / "ours")
    assert_same_state(load(tmp_path / "ours"), model)
    assert_holds_weights_of(nvfp4, model, without_dropin(tmp_path / "ours"))
    # Their default route, which expands at the first call, and rounds the inputs as ours does.
    theirs = [without_dropin(each, dequantize=False) for each in tmp_path.iterdir()]
    assert torch.equal(*map(logits_of, theirs))


@pytest.mark.slow
def test_other_schemes_go_to_transformers(nvfp4, llama, tmp_path, warnings):
    folder = written_by_compressed_tensors(load(llama), tmp_path / "fp8", "FP8_DYNAMIC")
    assert type(load(folder).hf_quantizer).__name__ == "CompressedTensorsHfQuantizer" and not warnings()
    with pytest.raises(ValueError, match=r"the weights of \w+ are not NVFP4"):
        load(folder, quantization_config=dropin.NVFP4Config())

    folder = written_by_compressed_tensors(load(llama), tmp_path / "nvfp4", "NVFP4A16")
    [group] = json.loads((folder / "config.json").read_text())["quantization_config"]["config_groups"].values()
    group["input_activations"] = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
    assert not layers_of(nvfp4, load(edited(folder, tmp_path / "w4a8", config_groups={"group_0": group})))
    assert "may expand it: the input_activations of group_0 are not NVFP4" in warnings()


def nan_scales():
    return torch.full((48, 2), 0x7F, dtype=torch.uint8).view(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({f"{UP}.pre_quant_scale": torch.ones(32)}, {}, r"up_proj\.pre_quant_scale \(AWQ"),
        ({f"{UP}.weight_scale": nan_scales()}, {}, r"up_proj\.weight_scale holds the byte 0x7F"),
        ({f"{UP}.weight_scale_2": None}, {}, r"missing .*up_proj\.weight_scale_2"),
        ({f"{UP}.bias": torch.ones(48)}, {}, r"up_proj\.bias, but the model's layer has no bias"),
        ({f"{UP}.weight": torch.ones(8, 16).byte(), f"{UP}.weight_scale": torch.ones(8, 2).byte()}, {}, r"\[8, 32\]"),
        ({"model.embed_tokens.weight_scale": torch.ones(1)}, {}, r"embed_tokens \(Embedding\), and only a whole"),
        ({}, {"enable_swizzle_layout": True}, r"weight_scale must have shape .* in layout_128x4"),
        ({}, {"quant_algo": "FP8"}, "quant_algo is 'FP8'"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, tensors, settings, message):
    with pytest.raises(ValueError, match=message):
        load(edited(MODELOPT, tmp_path, tensors, **settings))


@pytest.mark.slow
def test_device_maps(nvfp4, device, tmp_path):
    place, options = 0 if device == "cuda" else "cpu", {"quantization_config": dropin.NVFP4Config(weight_only=True)}
    expected = load(MODELOPT, **options)
    # Once anything is offloaded, Accelerate hooks each module that the map names, and those run apart.
    places = {name: place for name, module in expected.named_modules() if not list(module.children())}
    places = {name: place for name in places if not name.endswith("shared_input")} | {"lm_head": "disk"}
    model = load(MODELOPT, device_map=places, offload_folder=tmp_path, **options)
    with counting_products(nvfp4) as products:
        assert torch.equal(logits_of(model), logits_of(expected))
    assert len(products) == (7 + 7) + (7 + 4) and hasattr(model.get_submodule(UP), "_hf_hook")


def test_an_automatic_device_map_counts_4_bits(nvfp4, device):
    """In 16 bits the model takes 18 KB, and part of it would be offloaded."""
    model = load(MODELOPT, device_map="auto", max_memory={0 if device == "cuda" else "cpu": 14_000})
    assert model.get_submodule(UP).codes.device.type == device


def test_a_mixed_scheme_is_known_by_its_nvfp4_group():
    from dropin.adapters.transformers.nvfp4.schemes import FORMAT, NUMBERS, mentions_nvfp4, obstacles

    groups = {"attention": {"weights": NUMBERS | {"num_bits": 8}}, "mlp": {"weights": NUMBERS, "format": FORMAT}}
    settings = {"quant_method": "compressed-tensors", "quantization_status": "compressed", "config_groups": groups}
    assert mentions_nvfp4(settings) and list(obstacles(settings)) == ["the weights of attention are not NVFP4"]


@pytest.mark.slow
def test_a_head_in_nvfp4_is_untied_and_a_base_model_needs_none(nvfp4, llama, device, tmp_path):
    model = load(llama, quantization_config=dropin.NVFP4Config())
    model.lm_head = nvfp4.NVFP4Linear.from_linear(model.lm_head, 50.0)
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path)
    assert_same_state(loaded, model)
    assert not loaded.config.tie_word_embeddings and len(loaded.config.quantization_config.config_groups) == 2
    assert_same_state(transformers.AutoModel.from_pretrained(tmp_path), model.model)


@pytest.mark.slow
def test_untying_a_head_leaves_no_other_weight_random(nvfp4, device, tmp_path):
    """BART's three embeddings are tied by the same flag as its head."""
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 16}
    settings = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    bart = transformers.BartForConditionalGeneration
    bart(transformers.BartConfig(vocab_size=8, d_model=16, **settings)).save_pretrained(tmp_path / "plain")
    model = bart.from_pretrained(tmp_path / "plain", quantization_config=dropin.NVFP4Config(["model.decoder", "fc1"]))
    model.lm_head = nvfp4.NVFP4Linear.from_linear(model.lm_head)
    model.save_pretrained(tmp_path / "first")
    bart.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    assert_same_state(bart.from_pretrained(tmp_path / "second"), model)
    with pytest.raises(ValueError, match=r"lacks model\.shared\.weight, and has lm_head\.weight in NVFP4"):
        bart.from_pretrained(edited(tmp_path / "first", tmp_path / "third", {"model.shared.weight": None}))


def test_a_models_own_initialisation_spares_loaded_biases(llama, tmp_path, monkeypatch):
    """Code from the Hub often writes through `.data`, which Transformers cannot guard."""

    def initialise(self, module):
        if isinstance(module, nn.Linear) and module.bias is not None:
            module.bias.data.zero_()

    model = load(llama, quantization_config=dropin.NVFP4Config([".*mlp"]))
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(transformers.LlamaPreTrainedModel, "_init_weights", initialise)
    monkeypatch.setattr(transformers.LlamaPreTrainedModel, "_auto_class", "AutoModel")
    assert_same_state(load(tmp_path), model)
