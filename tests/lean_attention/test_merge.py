"""Shards merge into the whole, whichever kernel attended to them."""

import pytest
import torch

from dropin.paths import taking
from dropin.problem import judge

from . import cases


@pytest.mark.slow
def test_shards_merge_into_the_whole(lean, draw, path):
    """The first shard alone has the sinks. The last is empty, and so is the second request in every shard."""
    problem = draw(cases.simple(lengths=(90, 0), logit_cap=2.0, sinks=cases.FP32, out_dtype=cases.FP32))
    start = problem.arguments["kv_indptr"][:1]
    with taking(path):
        states = [
            problem.call(lean, kv_indptr=start + start.new_tensor([low, high, high]), **options)
            for low, high, options in ((0, 33, {}), (33, 90, {"sinks": None}), (90, 90, {"sinks": None}))
        ]
    judge(lean, problem, lean.merge_attention_states(*map(torch.stack, zip(*states, strict=True))))


def test_merging_no_shards_gives_the_empty_state(lean, device):
    with torch.device(device):
        out, lse = lean.merge_attention_states(torch.empty(0, 2, 4, 128), torch.empty(0, 2, 4))
    assert out.shape == (2, 4, 128) and not out.any() and lse.isneginf().all()


@pytest.mark.parametrize("tokens", [1, 2])
def test_an_empty_shard_of_flash_mla_changes_nothing(lean, load_kernel, device, no_tracing, tokens):
    mla = load_kernel("flash-mla")
    torch.manual_seed(0)
    with torch.device(device):
        q, cache = torch.randn(1, tokens, 2, 576).bfloat16(), torch.randn(1, 64, 1, 576).bfloat16()
        table, lengths = torch.zeros(1, 1, dtype=torch.int32), torch.tensor([[64], [0]], dtype=torch.int32)
    full, empty = (mla.flash_mla_with_kvcache(q, cache, table, n, 512, *mla.get_mla_metadata()) for n in lengths)
    assert full[1].isfinite().all() and empty[1].isposinf().all()

    for states in ((full, empty), (empty, full)):
        out, lse = lean.merge_attention_states(*map(torch.stack, zip(*states, strict=True)))
        assert torch.equal(out, full[0]) and torch.equal(lse, full[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("tokens", [(), (2,)], ids=["rows", "tokens"])
def test_gradients_are_those_of_the_formula(lean, device, tokens, dtype):
    """The last two shards are empty, and so is the second request in every shard."""
    torch.manual_seed(0)
    outputs, lses = torch.randn(4, 2, *tokens, 3, 16, device=device), torch.randn(4, 2, 3, *tokens, device=device)
    outputs[2:], outputs[:, 1] = torch.nan, torch.nan
    lses[2], lses[3], lses[:2, 1] = -torch.inf, torch.inf, -torch.inf
    leaves = outputs.to(dtype).requires_grad_(), lses.requires_grad_()
    results = lean.merge_attention_states(*leaves)
    seeds = [torch.randn_like(result) for result in results]

    values, logs = (leaf[:2, :1].double() for leaf in leaves)
    weights = logs.softmax(0).mT if tokens else logs.softmax(0)
    formula = (weights[..., None] * values).sum(0), logs.logsumexp(0)
    expected = torch.autograd.grad(formula, leaves, [seed[:1].double() for seed in seeds])
    torch.testing.assert_close(torch.autograd.grad(results, leaves, seeds), expected)
