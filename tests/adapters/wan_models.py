"""Tiny random models of Wan's family, and what they should compute on vsa."""

import copy
from unittest import mock

import pytest
import torch

diffusers = pytest.importorskip("diffusers", minversion="0.43")

DIM = 24
# Two tiles, of 16 and 4 tokens. The second grid has as many tokens, in other tiles.
GRID, OTHER_GRID = (2, 2, 5), (5, 2, 2)
_SMALL = {
    "num_attention_heads": 2, "attention_head_dim": 12, "in_channels": 4, "out_channels": 4, "text_dim": 8,
    "freq_dim": 8, "ffn_dim": 16, "num_layers": 1, "rope_max_seq_len": 32,
}  # fmt: skip


def small_wan(kind="WanTransformer3DModel", number=0, **options):
    torch.manual_seed(number)
    model = getattr(diffusers, kind)(**_SMALL | options).eval()
    for name, parameter in model.named_parameters():
        # So that self-attention is peaked, and is a large part of the result.
        if name.endswith(("attn1.norm_q.weight", "attn1.to_out.0.weight")):
            parameter.data *= 4
    return model


def inputs_of(model, grid=GRID, batch=1):
    generator, (frames, height, width) = torch.Generator().manual_seed(1), grid
    like = model.proj_out.bias

    def draw(*shape):
        return torch.randn(batch, *shape, generator=generator).to(like)

    return {
        "hidden_states": draw(model.config.in_channels, frames, 2 * height, 2 * width),
        "timestep": torch.full((batch,), 500, device=like.device),
        "encoder_hidden_states": draw(3, 8),
        "return_dict": False,
    }


def random_gates(blocks=("blocks.0",), number=2, dim=DIM):
    generator = torch.Generator().manual_seed(number)
    return {
        f"{block}.to_gate_compress.{kind}": torch.randn(shape, generator=generator) / 2
        for block in blocks
        for kind, shape in (("weight", (dim, dim)), ("bias", (dim,)))
    }


def gates_of(model):
    return {key: tensor.cpu() for key, tensor in model.state_dict().items() if "to_gate_compress" in key}


def on_the_reference(vsa, stock, grid, sparsity, gates=None):
    """A copy of an unpatched model, in which diffusers' own processor calls vsa's reference for its attention."""

    def processor_of(name, own):
        def process(attn, x, *rest):
            def attend(q, k, v, **_):
                gate = 0
                if gates:
                    weight, bias = (gates[f"{name}.to_gate_compress.{kind}"].to(x) for kind in ("weight", "bias"))
                    gate = torch.nn.functional.linear(x, weight, bias).view(q.shape)
                halves = (t if t.itemsize == 2 else t.bfloat16() for t in (q, k, v))
                return vsa.reference.video_attention_bshd(*halves, grid, sparsity, gate).to(q.dtype)

            with mock.patch(f"{type(own).__module__}.dispatch_attention_fn", attend):
                return own(attn, x, *rest)

        return process

    model = copy.deepcopy(stock)
    model.rope.float()  # so that it rounds queries and keys once, as the patch does, and selects the same tiles
    for name, block in model.named_modules():
        if hasattr(block, "attn1"):
            block.attn1.set_processor(processor_of(name, block.attn1.processor))
    return model


def distance(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_rounds_to(actual, expected, dtype=torch.float16):
    """Within four roundings of the 16-bit type that attention ran in."""
    assert actual.dtype == expected.dtype and distance(actual, expected) < 2 * torch.finfo(dtype).eps
