"""Mixtures of experts that are already in NVFP4, through `from_pretrained` and `save_pretrained`."""

import json

import pytest
import torch
from safetensors.torch import save_file

import dropin

from .mixtures import (
    KINDS,
    MODELOPT_FILES,
    assert_computes_as_its_twin,
    decoded_tensors,
    experts_of,
    mixture,
    tensors_in,
    with_linear_experts,
)
from .models import assert_same_state, edited, load, transformers, written_by_compressed_tensors

QWEN = MODELOPT_FILES / "qwen3_moe"
EXPERTS = "model.layers.0.mlp.experts"
WEIGHT_ONLY = dropin.NVFP4Config(weight_only=True)


def assert_compressed_tensors_reads(nvfp4, folder, kind):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    def as_in_model(tensors):
        return {key.replace("block_sparse_moe", "mlp"): tensor for key, tensor in tensors.items()}

    model = with_linear_experts(mixture(kind))
    config = QuantizationConfig.model_validate(json.loads((folder / "config.json").read_text())["quantization_config"])
    apply_quantization_config(model, config)
    compressor = ModelCompressor(quantization_config=config)
    compressor.compress_model(model)
    model.load_state_dict(as_in_model(tensors_in(folder)))
    compressor.decompress_model(model)
    for key, weight in as_in_model(decoded_tensors(nvfp4, folder)).items():
        torch.testing.assert_close(model.state_dict()[key].float(), weight, rtol=2**-7, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_modelopts_experts_load_and_save(nvfp4, kind, tmp_path, warnings):
    model, report = load(MODELOPT_FILES / kind, output_loading_info=True)
    [experts] = experts_of(nvfp4, model)
    assert not any(report.values()) and not warnings() and not list(experts.parameters())
    model.save_pretrained(tmp_path, max_shard_size="6KB")
    assert_same_state(load(tmp_path), model)
    theirs, ours = (decoded_tensors(nvfp4, folder) for folder in (MODELOPT_FILES / kind, tmp_path))
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=0)


@pytest.mark.slow
def test_modelopts_experts_compute_as_their_twin(nvfp4, device):
    assert_computes_as_its_twin(nvfp4, load(QWEN, quantization_config=WEIGHT_ONLY), QWEN)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_compressed_tensors_both_ways(nvfp4, kind, device, tmp_path):
    folder = written_by_compressed_tensors(with_linear_experts(mixture(kind)), tmp_path / "theirs", "NVFP4")
    model, report = load(folder, quantization_config=WEIGHT_ONLY, output_loading_info=True)
    [experts] = experts_of(nvfp4, model)
    gate, up = experts.up_alpha_bits.view(torch.float32).T
    assert not any(report.values()) and (gate > 3 * up).all()
    assert_computes_as_its_twin(nvfp4, model, folder)

    # With the inputs' scales, the linear layers and the experts are two groups of the config.
    model = load(folder) if kind == "mixtral" else model
    model.save_pretrained(tmp_path / "ours")
    assert_same_state(load(tmp_path / "ours"), model)
    assert_compressed_tensors_reads(nvfp4, tmp_path / "ours", kind)


@pytest.mark.slow
def test_experts_in_16_bits_beside_nvfp4_layers(nvfp4, device, tmp_path, warnings):
    mixture("mixtral").save_pretrained(tmp_path / "plain")
    model = load(tmp_path / "plain", quantization_config=dropin.NVFP4Config(["experts"]))
    assert not experts_of(nvfp4, model) and not warnings()
    model.save_pretrained(tmp_path / "ours")
    assert_compressed_tensors_reads(nvfp4, tmp_path / "ours", "mixtral")
    # An earlier release named only linear layers there.
    released = edited(tmp_path / "ours", tmp_path / "released", ignore=["lm_head"])
    assert_same_state(load(released), model)
    assert_same_state(load(released, quantization_config=dropin.NVFP4Config()), model)
    assert "the checkpoint has them in 16 bits" in warnings()


def test_a_base_model_loads_and_saves_its_own_state(nvfp4, tmp_path):
    model = load(QWEN)
    assert_same_state(transformers.AutoModel.from_pretrained(QWEN), model.model)
    model.model.save_pretrained(tmp_path)
    assert_same_state(transformers.AutoModel.from_pretrained(tmp_path), model.model)


def without(prefix):
    return dict.fromkeys(key for key in tensors_in(QWEN) if key.startswith(prefix))


@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        (without(f"{EXPERTS}.2."), {}, r"no .*experts\.2\.gate_proj"),
        ({f"{EXPERTS}.1.up_proj.bias": torch.ones(48)}, {}, r"experts\.1\.up_proj\.bias"),
        ({f"{EXPERTS}.bias": torch.ones(48)}, {}, r"experts\.bias"),
        ({f"{EXPERTS}.3.up_proj.weight_scale": torch.ones(1)}, {}, r"experts\.3\..*num_experts is 3"),
        ({}, {"moe_intermediate_size": 16}, "experts has intermediate_size=48, but the model's has 16"),
        ({}, {"hidden_act": "gelu"}, r"holds .*experts\.\d.*activation of Qwen3MoeExperts is none of"),
        ({}, {"dtype": torch.float32}, "need a dtype of bfloat16 or float16, got torch.float32"),
        ({}, {"quantization_config": dropin.NVFP4Config(["experts"])}, r"checkpoint has .*experts in NVFP4"),
        ({}, {"device_map": {EXPERTS: "disk", "": 0 if torch.cuda.is_available() else "cpu"}}, "experts on 'disk'"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, tensors, options, message):
    with pytest.raises(ValueError, match=message):
        load(edited(QWEN, tmp_path, tensors), **options)


def test_experts_under_a_name_that_the_model_lacks(nvfp4, tmp_path):
    """DeepSeek-V3's checkpoints hold one more layer than its model."""
    further = {key.replace("layers.0", "layers.1"): each for key, each in tensors_in(QWEN).items() if EXPERTS in key}
    assert_same_state(load(edited(QWEN, tmp_path / "further", further)), load(QWEN))
    with pytest.raises(ValueError, match=rf"holds model\.layers\.1\..* fits no module, and nothing for {EXPERTS}"):
        load(edited(QWEN, tmp_path / "moved", further | without(EXPERTS)))


def test_llama_4s_experts_are_refused(tmp_path):
    """They weight their inputs, not their outputs."""
    mixture("llama4_text", num_local_experts=3, intermediate_size_mlp=48, head_dim=16).save_pretrained(tmp_path)
    key = "model.layers.0.feed_forward.experts.down_proj_weight_scale"
    save_file(tensors_in(tmp_path) | {key: torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=rf"holds {key}, .* Llama4TextExperts has a forward of its own"):
        load(tmp_path, quantization_config=dropin.NVFP4Config())


def test_an_automatic_device_map_counts_4_bits(nvfp4, device):
    """With its experts in 16 bits the model takes 35 KB, and they would be offloaded."""
    model = load(QWEN, device_map="auto", max_memory={0 if device == "cuda" else "cpu": 28_000})
    assert experts_of(nvfp4, model)[0].up_codes.device.type == device
