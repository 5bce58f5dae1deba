"""`NVFP4Experts` as a module: quantising, filling, its state, and what torch does to modules."""

import copy
import io
import pickle
import sys

import numpy as np
import pytest
import torch

from .checkpoint_tools import distance
from .expert_tools import (
    EXPERTS,
    HIDDEN,
    INNER,
    NAME,
    QWEN,
    assert_computes,
    assert_same,
    checkpoint,
    routed,
    weights_in,
)

SIZES = EXPERTS, HIDDEN, INNER


@pytest.fixture
def experts(nvfp4, device):
    return nvfp4.NVFP4Experts.from_checkpoint(checkpoint(), NAME, device=device)


@pytest.fixture
def dense(device):
    """The gate is a transposed view, as Llama 4's is, and ten times up."""
    torch.manual_seed(0)
    weights = torch.randn(2, HIDDEN, INNER).mT, torch.randn(2, INNER, HIDDEN) / 10, torch.randn(2, HIDDEN, INNER) / 3
    return [weight.to(device, torch.bfloat16) for weight in weights]


def stored(expert):
    tensors, keys = checkpoint(), ("weight", "weight_scale", "weight_scale_2")
    return [[tensors[f"{NAME}.{expert}.{name}.{key}"] for key in keys] for name in QWEN]


def test_from_weights_quantises_each_projection_apart(nvfp4, dense, device):
    experts = nvfp4.NVFP4Experts.from_weights(*dense)
    saved = experts.to_checkpoint(NAME, device="cpu")
    weights = weights_in(saved, experts=range(2))
    for expert in range(2):
        for name, decoded, stack in zip(QWEN, weights[expert], dense, strict=True):
            assert distance(decoded, stack[expert]) < 0.11
            assert saved[f"{NAME}.{expert}.{name}.weight_scale"].float().max() == 448
    assert_computes(experts, weights, routed(device))
    assert_same(nvfp4.NVFP4Experts.from_checkpoint(saved, NAME), experts)


def test_from_weights_takes_sequences_and_shards(nvfp4, dense, device):
    _, up, down = dense
    shard = nvfp4.NVFP4Experts.from_weights(None, up, down, shard=range(1, 2))
    alone = [up[1].cpu()], torch.nn.ParameterList([down[1].cpu()])
    assert_same(nvfp4.NVFP4Experts.from_weights(None, *alone, shard=range(1, 2), num_experts=2, device=device), shard)
    assert shard.get_expert(1).gate is None


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda gate, up, down: (gate, up, down.mT), ValueError, r"down\[0\] must have shape \[64, 32\]"),
        (lambda gate, up, down: (gate[:1], up, down), ValueError, "gate must hold 2 experts, as up does, got 1"),
        (lambda gate, up, down: (gate, up[0], down), ValueError, r"up must have shape \[E, N, K\]"),
        (lambda gate, up, down: (gate, up[:, :24], down), ValueError, r"up\[0\] .* multiples of 16, got \[24, 64\]"),
        (lambda gate, up, down: (gate, [], down), ValueError, "up must hold an expert"),
        (lambda gate, up, down: (gate, None, down), TypeError, "up must be a tensor or a sequence"),
        (lambda gate, up, down: (gate, up, [down[0], None]), TypeError, r"down\[1\] must be a tensor"),
        (lambda gate, up, down: (gate.int(), up, down), TypeError, "gate must be .* got torch.int32"),
        (lambda gate, up, down: (gate / 0, up, down), ValueError, r"gate\[0\] must be finite"),
        (lambda gate, up, down: (gate, up, down, "silu", None, range(1, 3)), ValueError, "shard .* the 2 experts"),
    ],
)
def test_bad_weights_are_refused(nvfp4, dense, change, error, message):
    with pytest.raises(error, match=message):
        nvfp4.NVFP4Experts.from_weights(*change(*dense))


def test_set_expert_fills_by_global_id(nvfp4, device):
    shard = nvfp4.NVFP4Experts(*SIZES, shard=range(1, 3), device=device)
    shard.set_expert(1, *stored(1))
    gate, up, (codes, scales, alpha) = stored(2)
    shard.set_expert(2, up, gate, (codes, scales, alpha.item()))
    up, gate, down = shard.get_expert(2)
    shard.set_expert(2, gate, up, down)
    assert_same(shard, nvfp4.NVFP4Experts.from_checkpoint(checkpoint(), NAME, shard=range(1, 3)))
    with pytest.raises(ValueError, match=r"id must be in range\(1, 3\), got 0"):
        shard.set_expert(0, *stored(0))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda codes, scales, alpha: None, TypeError, r"down must be \(codes, scales, alpha\), got NoneType"),
        (lambda codes, scales, alpha: (codes.T, scales, alpha), ValueError, r"down's codes .* \[64, 16\]"),
        (lambda codes, scales, alpha: (codes, scales.float(), alpha), TypeError, "down's scales .* torch.float32"),
        (lambda codes, scales, alpha: (codes, codes[:, :2] | 128, alpha), ValueError, "down's scales holds the byte"),
        (lambda codes, scales, alpha: (codes, scales, -alpha), ValueError, "down's alpha must be positive"),
        (lambda codes, scales, alpha: (codes, scales, alpha.repeat(2)), ValueError, "down's alpha .* one element"),
    ],
)
def test_a_bad_expert_is_refused_with_nothing_written(experts, change, error, message):
    before, (gate, up, down) = copy.deepcopy(experts), stored(1)
    with pytest.raises(error, match=message):
        experts.set_expert(0, gate, up, change(*down))
    assert_same(experts, before)


def test_a_gate_is_neither_dropped_nor_invented(nvfp4):
    gate, up, down = stored(0)
    with pytest.raises(ValueError, match="gate must be None"):
        nvfp4.NVFP4Experts(*SIZES, gated=False).set_expert(0, gate, up, down)
    with pytest.raises(TypeError, match="gate must be"):
        nvfp4.NVFP4Experts(*SIZES).set_expert(0, None, up, down)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [((0, 64, 32), "num_experts .* 0"), ((3, 72, 32), "hidden_size .* 72"), ((3, 64, -16), "intermediate_size .* -16")],
)
def test_bad_sizes_are_refused(nvfp4, sizes, message):
    with pytest.raises(ValueError, match=message):
        nvfp4.NVFP4Experts(*sizes)


def test_narrow_numpy_integers_do_not_wrap(nvfp4, experts, device):
    assert nvfp4.NVFP4Experts(np.uint8(1), np.uint8(16), np.uint8(128)).up_codes.shape == (1, 256, 8)
    held = [each.view(torch.float32) if each.dtype == torch.int32 else each for each in experts.buffers()]
    with pytest.raises(ValueError, match=r"total_experts must .* got 255"):
        nvfp4.experts_fp4(*routed(device), *held, first_expert=np.uint8(255), total_experts=255)


def test_tokens_of_another_width_are_blamed(experts, device):
    x, *routes = routed(device)
    with pytest.raises(ValueError, match=rf"x must have shape \[T, {HIDDEN}\] .* got \[{len(x)}, 16\]"):
        experts(x[:, :16], *routes)


def test_weights_take_four_and_a_half_bits(nvfp4):
    experts = nvfp4.NVFP4Experts(128, 2048, 768, device="meta")
    assert sum(each.nbytes for each in experts.state_dict().values()) == 128 * 3 * (2048 * 768 * 4.5 / 8 + 4)


def test_the_state_loads_also_from_the_meta_device(nvfp4, experts, dense, device):
    with torch.device("meta"):
        assigned = nvfp4.NVFP4Experts(*SIZES)
    with pytest.raises(ValueError, match="meta device"):
        assigned.set_expert(0, *stored(0))
    assert assigned(*routed("meta")).shape == (4, HIDDEN)
    assigned.load_state_dict(experts.state_dict(), assign=True)
    copied = nvfp4.NVFP4Experts.from_checkpoint(checkpoint(), NAME, device="meta").to_empty(device=device)
    copied.load_state_dict(experts.state_dict())
    assert_same(assigned, experts)
    assert_same(copied, experts)
    assert nvfp4.NVFP4Experts.from_weights(*(weight.to("meta") for weight in dense)).up_codes.is_meta
    with pytest.raises(ValueError, match=r"gate\[0\] is on the meta device"):
        nvfp4.NVFP4Experts.from_weights(*(weight.to("meta") for weight in dense), device=device)


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("up_codes", lambda codes: codes.half(), "must be torch.uint8"),
        ("down_alpha_bits", lambda bits: bits.float(), "must be torch.int32"),
        ("down_alpha_bits", lambda bits: bits * 0, "must be positive"),
        ("up_scales", lambda scales: scales | 0x7F, "holds the byte 0x7F"),
    ],
)
def test_a_spoilt_state_is_refused_with_nothing_written(nvfp4, experts, key, change, message):
    state, fresh = experts.state_dict(), nvfp4.NVFP4Experts(*SIZES)
    with pytest.raises(RuntimeError, match=f"{key} {message}"):
        fresh.load_state_dict(state | {key: change(state[key])})
    assert_same(fresh, nvfp4.NVFP4Experts(*SIZES))


def test_copies_and_casts_keep_every_bit(nvfp4, device):
    experts = nvfp4.NVFP4Experts.from_checkpoint(checkpoint(), NAME, "gelu_tanh", 7, range(1, 3))
    assert repr(experts) == (
        "NVFP4Experts(num_experts=3, hidden_size=64, intermediate_size=32, gated=True, activation='gelu_tanh', "
        "limit=7.0, shard=range(1, 3))"
    )
    moved = copy.deepcopy(experts).half().type(torch.float32).to(device, torch.bfloat16)
    assert {each.device.type for each in moved.buffers()} == {torch.device(device).type}
    assert_same(moved, experts)
    pickled, build = pickle.dumps(experts), nvfp4.__name__.encode()
    assert build in pickled
    for each in (pickled, pickled.replace(build, build[:-4] + b"0123")):  # as another build names its modules
        assert_same(pickle.loads(each), experts)


def test_autocast_takes_float32_inputs(experts, device):
    x, *routes = routed(device)
    with pytest.raises(TypeError, match=r"x must be .* got torch\.float32"):
        experts(x.float(), *routes)
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        out = experts(x.float(), *routes)
    assert torch.equal(out, experts(x, *routes))


@pytest.mark.slow
def test_shards_compile(nvfp4, device, compile_whole):
    for shard, tokens in ((range(2), 4), (range(1, 3), 3)):
        experts = nvfp4.NVFP4Experts.from_checkpoint(checkpoint(), NAME, shard=shard, device=device)
        inputs = [each[:tokens] for each in routed(device)]
        assert torch.equal(compile_whole(experts, dynamic=True)(*inputs), experts(*inputs))


@pytest.mark.parametrize(("is_terminal", "is_slow"), [(True, True), (True, False), (False, True)])
def test_only_a_slow_load_on_a_terminal_shows_progress(nvfp4, monkeypatch, is_terminal, is_slow):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(nvfp4.moe.filling, "_QUIET_SECONDS", 0 if is_slow else 3600)
    nvfp4.NVFP4Experts.from_checkpoint(checkpoint(), NAME)
    shown = stream.getvalue()
    assert f"Loading {NAME}" in shown and "0/3" in shown if is_terminal and is_slow else not shown
    assert "\n" not in shown
