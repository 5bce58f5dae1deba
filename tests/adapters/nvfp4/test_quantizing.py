"""Quantising a 16-bit model as it loads, and saving it."""

import gc
import math
import weakref

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import dropin
from dropin.paths import taking

from .models import (
    MODELOPT,
    SIZES,
    UP,
    assert_computes_as_stock,
    assert_same_state,
    layers_of,
    load,
    saved,
    transformers,
)


def test_quantising_while_loading_and_saving(nvfp4, llama, device, path, tmp_path):
    model, plain = load(llama, quantization_config=dropin.NVFP4Config(["down_proj"])), load(llama).to(device)
    assert len(layers_of(nvfp4, model)) == 6 and model.lm_head.weight is model.model.embed_tokens.weight
    expected = nvfp4.NVFP4Linear.from_linear(plain.model.layers[0].self_attn.k_proj).state_dict()
    torch.testing.assert_close(model.model.layers[0].self_attn.k_proj.state_dict(), expected, rtol=0, atol=0)
    with taking(path) as taken:
        assert_computes_as_stock(nvfp4, model, products=3)
    assert taken == {path}

    model.save_pretrained(tmp_path, max_shard_size="6KB")
    loaded, report = load(tmp_path, output_loading_info=True)
    assert not any(report.values()) and loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert_same_state(loaded, model)


def test_bad_options(llama):
    for error, message, call in [
        (TypeError, "must be a list of strings, got 'q_proj'", lambda: dropin.NVFP4Config("q_proj")),
        (ValueError, r"holds '\(', a bad pattern", lambda: dropin.NVFP4Config(["("])),
        (TypeError, "weight_only must be True or False, got 'no'", lambda: dropin.NVFP4Config(weight_only="no")),
        (ValueError, "'w1', which matches no", lambda: load(llama, quantization_config=dropin.NVFP4Config(["w1"]))),
        (ValueError, "'w1', which matches no", lambda: load(MODELOPT, quantization_config=dropin.NVFP4Config(["w1"]))),
        (ValueError, "nothing in a Llama", lambda: load(llama, quantization_config=dropin.NVFP4Config(["model"]))),
        (ValueError, "has .*up_proj in NVFP4", lambda: load(MODELOPT, quantization_config=dropin.NVFP4Config([UP]))),
        (ValueError, "on 'disk', but NVFP4 layers cannot", lambda: load(MODELOPT, device_map={"": "disk"})),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.slow
def test_a_weight_that_is_not_finite_is_named(llama, tmp_path):
    plain = load(llama)
    plain.get_submodule(UP).weight.data[1, 2] = math.nan
    plain.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"up_proj\.weight cannot be quantised.*nan"):
        load(tmp_path, quantization_config=dropin.NVFP4Config())


@pytest.mark.slow
def test_one_16_bit_layer_is_held_at_a_time(nvfp4, llama, monkeypatch):
    loading, read, alive = transformers.core_model_loading, [], []
    materialize = loading._materialize_copy

    def watched(*arguments):
        tensor = materialize(*arguments).clone()
        if tensor.ndim == 2 and len(tensor) != SIZES["vocab_size"]:
            gc.collect(1)  # the interpreter leaves cycles of its own
            read.append(weakref.ref(tensor.untyped_storage()))
            alive.append(sum(storage() is not None for storage in read))
        return tensor

    monkeypatch.setattr(loading, "_materialize_copy", watched)
    load(llama, quantization_config=dropin.NVFP4Config())
    assert alive == [1] * 7


@pytest.mark.gpu
def test_the_gpus_peak_is_the_model_and_one_layer(tmp_path):
    folder = saved(tmp_path, hidden_size=1024, intermediate_size=4096, num_hidden_layers=8)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model = load(folder, quantization_config=dropin.NVFP4Config())
    assert torch.cuda.memory_allocated() - before < 1.05 * model.get_memory_footprint()
    assert torch.cuda.max_memory_allocated() - before < 1.05 * model.get_memory_footprint() + 2 * 1024 * 4096


@pytest.mark.parametrize(
    ("kind", "auto", "stays"),
    [
        ("bert", "AutoModelForSequenceClassification", "classifier"),
        ("jetmoe", "AutoModelForCausalLM", "model.layers.0.mlp.router.layer"),
    ],
)
def test_a_head_with_a_bias_and_a_layer_within_a_router_stay(kind, auto, stays):
    from dropin.adapters.transformers.nvfp4.rounding import choose_layers

    with torch.device("meta"):
        model = getattr(transformers, auto).from_config(transformers.AutoConfig.for_model(kind, num_hidden_layers=1))
    chosen, left = choose_layers(model, [])
    assert type(model.get_submodule(stays)) is nn.Linear
    assert chosen and stays not in chosen and not left


@pytest.mark.parametrize("as_released", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_layers_swapped_by_hand_come_back_or_fail_loudly(nvfp4, llama, device, tmp_path, as_released):
    model = load(llama).to(device)
    for name, input_scale in ((UP, None), ("model.layers.0.self_attn.q_proj", 70.0)):
        model.set_submodule(name, nvfp4.NVFP4Linear.from_linear(model.get_submodule(name), input_scale))
    model.save_pretrained(tmp_path, state_dict=model.state_dict() if as_released else None)
    if not as_released:
        with pytest.raises(RuntimeError, match="mismatched"):
            load(tmp_path)
    assert_same_state(load(tmp_path, quantization_config=dropin.NVFP4Config()), model)


@pytest.mark.slow
def test_a_model_whose_checkpoint_has_other_names(nvfp4, tmp_path):
    """LLaVA's are renamed as they load, and its CLIP initialises the projections from their parent."""
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlavaConfig(text_config=SIZES, vision_config=vision | {"image_size": 8, "patch_size": 4})
    llava = transformers.LlavaForConditionalGeneration
    llava(config).bfloat16().save_pretrained(tmp_path / "plain")
    model = llava.from_pretrained(tmp_path / "plain", quantization_config=dropin.NVFP4Config())
    assert len(layers_of(nvfp4, model)) == 15
    model.save_pretrained(tmp_path / "ours")
    assert f"language_model.{UP}.weight_packed" in load_file(tmp_path / "ours/model.safetensors")
    loaded, report = llava.from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(report.values())
    assert_same_state(loaded, model)
