"""`NVFP4Experts.from_checkpoint` and `to_checkpoint`."""

import json
import re
import warnings
from collections import UserDict

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from .checkpoint_tools import folder_of, quantized
from .expert_tools import (
    MIXTRAL,
    NAME,
    QWEN,
    UNGATED,
    assert_computes,
    assert_same,
    checkpoint,
    routed,
    stacked,
    weights_in,
)

ROUTER = "model.layers.3.mlp.gate.weight"


@pytest.fixture
def load(nvfp4):
    return lambda tensors, *options, **named: nvfp4.NVFP4Experts.from_checkpoint(tensors, NAME, *options, **named)


def without(tensors, part):
    return {key: tensor for key, tensor in tensors.items() if part not in key}


@pytest.mark.parametrize(("writer", "names"), [("modelopt", QWEN), ("compressed-tensors", MIXTRAL)])
def test_each_projection_keeps_its_own_alpha_and_small_scales(load, device, writer, names):
    tensors = checkpoint(writer, names)
    experts = load({key: tensor.to(device) for key, tensor in tensors.items()})
    assert_computes(experts, weights_in(tensors, names), routed(device))


def test_a_shard_without_a_gate(load, device):
    tensors = checkpoint(names=UNGATED, hidden=48, inner=16)
    experts = load(tensors, "relu2", 1.5, range(1, 3), device=device)
    weights = weights_in(tensors, UNGATED, range(1, 3))
    assert_computes(experts, weights, routed(device, 48), activation=lambda x: x.relu() ** 2, limit=1.5)


def test_every_source_gives_the_same_experts(load, tmp_path):
    tensors = checkpoint()
    keys = sorted(tensors)
    files = {key: f"{place * 2 // len(keys)}.safetensors" for place, key in enumerate(keys)}  # expert 1 is in both
    for file in set(files.values()):
        save_file({key: tensors[key] for key in keys if files[key] == file}, tmp_path / file)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": files | {ROUTER: "absent.safetensors"}}))
    save_file(tensors, whole := tmp_path / "whole.st")
    with safe_open(whole, "pt") as handle:
        for source in (handle, whole, str(index), tmp_path):
            assert_same(load(source), load(tensors))

    (tmp_path / "0.safetensors").unlink()
    assert_same(load(tmp_path, shard=range(2, 3)), load(tensors, shard=range(2, 3)))


def test_a_shard_reads_only_its_experts_and_needs_no_others(load):
    class Watched(UserDict):
        def __getitem__(self, key):
            read.add(key.split(".")[-3])
            return super().__getitem__(key)

    tensors, read = checkpoint(), set()
    shard = load(Watched(tensors), shard=range(1, 2))
    assert read == {"1"} and (shard.num_experts, shard.shard) == (3, range(1, 2))
    for key, whole in load(tensors).state_dict().items():
        assert torch.equal(shard.get_buffer(key), whole[1:2])
    alone = without(without(tensors, "experts.0."), "experts.2.")
    assert_same(load(alone, shard=range(1, 2), num_experts=3), shard)
    assert load(alone, shard=range(1, 2)).num_experts == 2


def test_an_empty_shard_gives_zeros(load, device):
    assert not load(checkpoint(), shard=range(3, 3), device=device)(*routed(device)).any()


def test_the_stacked_form_gives_the_same_experts(load, tmp_path):
    tensors, shard = checkpoint(), range(1, 3)
    assert_same(load(stacked(tensors)), load(tensors))
    assert_same(load(folder_of(tmp_path, stacked(tensors), {}), shard=shard), load(tensors, shard=shard))
    assert_same(load(stacked(tensors, shard), shard=shard, num_experts=3), load(tensors, shard=shard))


@pytest.mark.parametrize("names", [QWEN, MIXTRAL, UNGATED])
def test_to_checkpoint_gives_back_what_compressed_tensors_stored(load, tmp_path, names):
    tensors = without(checkpoint("compressed-tensors", names, hidden=144, inner=80), "input_global_scale")
    experts = load(tensors, shard=range(1, 3))
    saved = experts.to_checkpoint(NAME, projections=names if names[0] else QWEN)
    assert saved.keys() == without(tensors, "experts.0.").keys()
    for key, tensor in saved.items():
        # Neighbouring global scales may have one reciprocal.
        torch.testing.assert_close(tensor, tensors[key], rtol=2**-23 if "global" in key else 0, atol=0)
    assert_same(load(folder_of(tmp_path, saved, {}), shard=range(1, 3)), experts)


def test_the_experts_share_no_memory_with_a_checkpoint(load):
    tensors = checkpoint()
    experts = load(tensors)
    for tensor in (*tensors.values(), *experts.to_checkpoint().values()):
        tensor.zero_()
    assert_same(experts, load(checkpoint()))


def full(shape, byte):
    return torch.full(shape, byte, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("1.up_proj.bias", torch.zeros(32)),
        ("down_proj_bias", torch.zeros(3, 64)),
        ("1.up_proj.pre_quant_scale", torch.ones(64)),
        ("1.w1.weight", full((32, 32), 0)),
        ("2.gate_up_proj.weight", full((64, 32), 0)),
        ("2.gate_proj.weight", full((16, 32), 0)),
        ("0.down_proj.weight", full((64, 12), 0)),
        ("0.down_proj.weight", full((1024,), 0)),
        ("2.down_proj.weight", torch.zeros(64, 32, dtype=torch.bfloat16)),
        ("2.down_proj.weight_scale", full((128, 4), 0)),
        ("2.up_proj.weight_scale", full((32, 4), 0x7F)),
        ("1.down_proj.weight_scale", full((64, 2), 0xB0)),
        ("2.gate_proj.weight_scale_2", torch.tensor(0.0)),
        ("1.down_proj.weight_scale_2", torch.tensor(torch.nan)),
        ("1.down_proj.weight_scale_2", torch.ones(2)),
        ("1.down_proj.weight_scale_2", torch.tensor(1e-7, dtype=torch.float16)),
        ("1.down_proj.weight_scale_2", None),
    ],
)
def test_a_bad_tensor_is_refused_by_key(load, key, value):
    with pytest.raises(ValueError, match=re.escape(f"{NAME}.{key}")):
        load(checkpoint() | {f"{NAME}.{key}": value})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("gate_up_proj_bias", torch.zeros(3, 64)),
        ("gate_up_proj", full((3, 64, 32), 0)),
        ("down_proj", full((16, 64), 0)),
        ("down_proj_weight_scale", full((3, 64, 2), 0)),
        ("down_proj_weight_scale", full((3, 2, 64), 0x7F)),
        ("down_proj_weight_scale_2", torch.ones(2)),
        ("down_proj_weight_scale_2", torch.zeros(3)),
        ("gate_up_proj_weight_scale_2", None),
    ],
)
def test_a_bad_stack_is_refused_by_key(load, key, value):
    with pytest.raises(ValueError, match=re.escape(f"{NAME}.{key}")):
        load(stacked(checkpoint()) | {f"{NAME}.{key}": value})


@pytest.mark.parametrize("part", ["experts.0.", "experts.1.", "experts.0.gate_proj", "experts.2.down_proj"])
def test_a_missing_expert_is_refused_by_key(load, part):
    with pytest.raises(ValueError, match=re.escape(part)):
        load(without(checkpoint(), part))


def test_a_missing_last_expert_shows_by_the_router_the_count_or_the_shard(load):
    router = {ROUTER: torch.zeros(4, 64)}
    for extra, options in ((router, {}), ({}, {"num_experts": 4}), ({}, {"shard": range(2, 4)})):
        with pytest.raises(ValueError, match=r"experts\.3\.gate_proj"):
            load(checkpoint() | extra, **options)
    assert load(checkpoint() | router, num_experts=3).num_experts == 3


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"shard": (0, 2)}, TypeError, r"shard must be a range, got \(0, 2\)"),
        ({"shard": range(0, 3, 2)}, ValueError, r"shard .* range\(0, 3, 2\)"),
        ({"shard": range(-1, 2)}, ValueError, r"shard .* range\(-1, 2\)"),
        ({"shard": range(4), "num_experts": 3}, ValueError, r"shard .* range\(0, 4\)"),
        ({"num_experts": 2}, ValueError, r"experts\.2\..*num_experts is 2"),
        ({"num_experts": 3.0}, TypeError, "num_experts .* 3.0"),
        ({"activation": "gelu"}, ValueError, "activation .* 'gelu'"),
        ({"limit": -1}, ValueError, "limit .* -1"),
    ],
)
def test_bad_options_are_refused(load, options, error, message):
    with pytest.raises(error, match=message):
        load(checkpoint(), **options)


def test_a_wrong_name_is_told_what_lies_under_it(nvfp4):
    with pytest.raises(ValueError, match=r"no experts .* found .*mlp\.experts\.0"):
        nvfp4.NVFP4Experts.from_checkpoint(checkpoint(), "model.layers.3.mlp")


def test_what_a_config_declares_is_refused(load, tmp_path):
    rotation = {"apply": [{"location": "input", "targets": [r"re:.*2\.down_proj"]}]}
    for settings, message in (
        ({"enable_swizzle_layout": True}, "tiled scales"),
        ({"transform_config": {"config_groups": {"R4": rotation}}}, r"'R4' to the input of .*2\.down_proj"),
    ):
        with pytest.raises(ValueError, match=message):
            load(folder_of(tmp_path, checkpoint(), settings))


def test_tiled_scales_of_the_linear_shape_are_refused(nvfp4, load):
    def layers(tiled):
        parts = (quantized(nvfp4, 256, 256, f"{NAME}.0.{name}", tiled)[0] for name in QWEN)
        return {key: tensor for part in parts for key, tensor in part.items()}

    assert load(layers(tiled=False)).hidden_size == 256
    with pytest.raises(ValueError, match=r"0\.down_proj\.weight_scale is tiled"):
        load(layers(tiled=True))


@pytest.mark.gpu
@pytest.mark.parametrize("writer", ["modelopt", "compressed-tensors"])
def test_loading_holds_the_weights_once_and_waits_for_no_expert(load, device, writer):
    def waits(count):
        tensors = {key: each.to(device) for key, each in checkpoint(writer, QWEN, count, 512, 256).items()}
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with warnings.catch_warnings(record=True) as caught, torch.device(device):
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                experts = load(tensors)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        assert torch.cuda.max_memory_allocated() - before < sum(each.nbytes for each in experts.buffers()) + 2**20
        return sum("called a synchronizing" in str(each.message) for each in caught)

    assert 0 < waits(64) <= waits(4)
