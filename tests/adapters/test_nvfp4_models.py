"""Tiny models through `from_pretrained` and `save_pretrained`, against stock models with the decoded weights."""

import copy
import gc
import json
import logging
import math
import shutil
import sys
import weakref
from logging.handlers import BufferingHandler

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import dropin
from dropin.paths import taking

from ..harness.processes import output_of
from ..nvfp4.checkpoint_files.write import probe
from ..nvfp4.checkpoint_tools import FILES, decoded, distance
from ..nvfp4.products import counting_products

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


@pytest.fixture(autouse=True)
def nvfp4(load_kernel, monkeypatch):
    """Installed for one test."""
    from dropin.adapters.transformers.nvfp4 import assembly, registration, rounding, saving, stored

    for module in (assembly, rounding, saving, stored):
        monkeypatch.setattr(module, "load", load_kernel)
    chooser = transformers.quantizers.AutoHfQuantizer
    for name in ("supports_quant_method", "merge_quantization_configs"):
        monkeypatch.setattr(chooser, name, vars(chooser)[name])
    registration.register.cache_clear()
    dropin.install("transformers")
    yield load_kernel("nvfp4")
    registration.register.cache_clear()


@pytest.fixture
def warnings():
    handler = BufferingHandler(100)
    logging.getLogger("dropin").addHandler(handler)
    yield lambda: "\n".join(record.getMessage() for record in handler.buffer)
    logging.getLogger("dropin").removeHandler(handler)


def saved(folder, kind="llama", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("llama"), attention_bias=True, tie_word_embeddings=True)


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


def written_by_compressed_tensors(source, folder, scheme, ignore=("lm_head",)):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = load(source)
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
    folder = written_by_compressed_tensors(llama, tmp_path / "theirs", scheme, ["lm_head", "re:.*k_proj"])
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
    folder = written_by_compressed_tensors(llama, tmp_path / "fp8", "FP8_DYNAMIC")
    assert type(load(folder).hf_quantizer).__name__ == "CompressedTensorsHfQuantizer" and not warnings()
    with pytest.raises(ValueError, match=r"the weights of \w+ are not NVFP4"):
        load(folder, quantization_config=dropin.NVFP4Config())

    folder = written_by_compressed_tensors(llama, tmp_path / "nvfp4", "NVFP4A16")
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
def test_experts_stay_or_are_refused(nvfp4, tmp_path, warnings):
    folder = saved(tmp_path / "plain", "mixtral", num_local_experts=4)
    model = load(folder, quantization_config=dropin.NVFP4Config(), experts_implementation="eager")
    assert "of this model's weights, and stay in 16 bits" in warnings()
    assert_computes_as_stock(nvfp4, model, products=2)
    model.save_pretrained(tmp_path / "attention")
    assert_same_state(load(tmp_path / "attention"), model)

    expert = "model.layers.0.block_sparse_moe.experts.0.w1"
    layer = model.model.layers[0].self_attn.o_proj
    apart = {key: tensor.cpu() for key, tensor in layer.to_checkpoint(expert).items()} | {f"{expert}.weight": None}
    for tensors in (apart, {"model.layers.0.mlp.experts.down_proj_weight_scale": torch.ones(1)}):
        with pytest.raises(ValueError, match=r"mlp\.experts \(MixtralExperts\), and NVFP4 experts are not supported"):
            load(edited(tmp_path / "attention", tmp_path / "experts", tensors))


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
