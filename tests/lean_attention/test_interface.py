"""`flash_attn_forward`, called directly with what few models pass, and the limits of the calls under it."""

import logging
import re
from unittest import mock

import pytest
import torch

from dropin.parity import bits
from dropin.suites.lean_attention.model_caches import Dense, Paged

from .test_plans import plan_of
from .tiny_models import assert_close, counting_launches


@pytest.fixture
def tensors(device):
    def make(queries, tokens, batch=1):
        torch.manual_seed(0)
        shapes = (2, queries, 16), (1, tokens, 16), (1, tokens, 24)
        return [torch.randn(batch, *shape, device=device) for shape in shapes]

    return make


@pytest.fixture
def check(lean):
    """Compares a call with the reference under a mask, and says whether the kernels ran."""

    def run(qkv, mask, seen, **keywords):
        with counting_launches() as launches:
            out, weights = lean.flash_attn_forward(None, *qkv, mask, scaling=0.4, **keywords)
        scoring = {"sm_scale": 0.4, "logit_cap": keywords.get("softcap", 0.0), "sinks": keywords.get("s_aux")}
        expected = lean.reference.decode_attention_dense(*qkv, None if seen is None else seen.to(out.device), **scoring)
        assert weights is None and out.is_contiguous()
        assert_close(out.double(), expected)
        return bool(launches)

    return run


def band(queries, tokens, left, right):
    return torch.ones(queries, tokens, dtype=torch.bool).triu(tokens - queries - left).tril(tokens - queries + right)


@pytest.mark.parametrize("softcap", [0.0, 1.5])
@pytest.mark.parametrize(
    ("tokens", "keywords", "seen"),
    [
        (20, {}, band(20, 20, 20, 0)),
        (25, {}, torch.ones(20, 25, dtype=torch.bool).tril()),
        (25, {"is_causal": False}, None),
        (20, {"sliding_window": 4}, band(20, 20, 3, 0)),
        (20, {"sliding_window": 4, "is_causal": False}, band(20, 20, 3, 3)),
        (20, {"sliding_window": (30, 2), "is_causal": False}, band(20, 20, 30, 2)),
    ],
)
def test_prefill_without_a_mask(check, tensors, lean, monkeypatch, softcap, tokens, keywords, seen):
    monkeypatch.setattr(lean.interface.prefill, "_SCORES_AT_ONCE", 300)
    assert not check(tensors(20, tokens), None, seen, softcap=softcap, **keywords)


def test_a_window_and_a_bias_reach_the_kernel(check, tensors, device):
    bias = torch.randn(1, 2, 1, 9, device=device)
    seen = bias.where(band(1, 9, 3, 0).to(device), -torch.inf)
    assert check(tensors(1, 9), None, seen, sliding_window=4, position_bias=bias)


@pytest.mark.parametrize("softcap", [0.0, 1.5])
@pytest.mark.parametrize("kind", ["bool", "additive", "causal"])
def test_a_bias_joins_the_mask(check, tensors, device, kind, softcap):
    bias, seen = torch.randn(1, 2, 5, 5, device=device), band(5, 5, 5, 0).to(device)
    mask = {"bool": seen, "additive": torch.where(seen, 0.0, -torch.inf), "causal": None}[kind]
    check(tensors(5, 5), mask, bias.where(seen, -torch.inf), position_bias=bias, softcap=softcap)


def test_sinks_for_each_token(lean, tensors, device):
    (q, k, v), sinks = tensors(3, 3), torch.randn(1, 2, 3, 1, device=device)
    out, _ = lean.flash_attn_forward(None, q, k, v, None, is_causal=False, sinks=sinks)
    rows = [lean.reference.decode_attention_dense(q[:, :, [n]], k, v, sinks=sinks[0, :, n, 0]) for n in range(3)]
    assert_close(out.double(), torch.cat(rows, 1))


@pytest.mark.parametrize(("counts", "window"), [((14, 0, 2), 2), ((14, 0, 2), None), ((1, 0, 1), 3)])
def test_packed_sequences_see_only_their_own_keys(lean, tensors, device, counts, window):
    """One query and two keys of padding follow the last sequence."""
    lengths, real = (15, 2, 4), sum(counts)
    q, k, v = tensors(real + 1, 23)
    offsets = [torch.tensor([0, *each], device=device).cumsum(0, dtype=torch.int32) for each in (counts, lengths)]
    packing = {"cu_seq_lens_q": offsets[0], "cu_seq_lens_k": offsets[1], "max_length_q": max(counts)}
    with counting_launches() as launches:
        out, _ = lean.flash_attn_forward(None, q, k, v, None, sliding_window=window, **packing)
    seen = torch.block_diag(*(band(*each, (window or 99) - 1, 0) for each in zip(counts, lengths, strict=True)))
    expected = lean.reference.decode_attention_dense(q[:, :, :real], k[:, :, :21], v[:, :, :21], seen.to(device))
    assert_close(out[:, :real].double(), expected)
    assert out.isfinite().all() and bool(launches) == (real < 16)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda q, k, v: (q.requires_grad_(), k, v, None), "it needs gradients"),
        (lambda q, k, v: (q.double(), k.double(), v.double(), None), "torch.float64"),
        (lambda q, k, v: (q, k.mT.contiguous().mT, v, None), "not contiguous"),
        (lambda q, k, v: (q[:1], k, v, None), "broadcast"),
        (lambda q, k, v: (q, k, v, k[0, 0, :, 0][None] > 0), "its mask"),
    ],
)
def test_a_declined_step_runs_in_torch_and_says_why(lean, tensors, spoil, reason):
    q, k, v, mask = spoil(*tensors(1, 9, batch=2))
    lean.interface.api._warn_once.cache_clear()
    with mock.patch.object(logging.getLogger("lean_attention"), "warning") as warning, counting_launches() as launches:
        out, _ = [lean.flash_attn_forward(None, q, k, v, mask) for _ in range(2)][1]
    [call] = warning.call_args_list
    assert reason in call.args[1] and not launches and out.requires_grad == q.requires_grad
    assert_close(out.double(), lean.reference.decode_attention_dense(q.expand(2, -1, -1, -1), k, v, mask))


@pytest.mark.parametrize("softcap", [None, 1.5])
def test_dropout_is_applied(lean, tensors, softcap):
    q, k, v = tensors(1, 1)
    # A single key has a weight of 1, which each head either loses or doubles.
    outs = [lean.flash_attn_forward(None, q, k, torch.ones_like(v), None, 0.5, softcap=softcap)[0] for _ in range(8)]
    assert torch.stack(outs).round(decimals=3).unique().tolist() == [0, 2]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (
            {"indices": torch.zeros(1, 1, 2)},
            "indices, since it has no sparse attention, got a tensor of shape [1, 1, 2]",
        ),
        ({"block_indices": torch.zeros(2)}, "block_indices"),
        ({"sinks": torch.zeros(1, 2, 1, 1), "s_aux": torch.zeros(2)}, "cannot honour sinks"),
        ({"block_table": torch.zeros(1, 2), "dropout": 0.5}, "dropout, since block_table is given, got 0.5"),
        ({"block_table": torch.zeros(1, 2)}, "cu_seq_lens_k [n + 1], got [1, 2, 1, 16] and None"),
        ({"cu_seq_lens_q": torch.zeros(2)}, "vectors of one length, got [[2], None]"),
        ({"sliding_window": 0}, "sliding_window must be at least 1, got 0"),
    ],
)
def test_what_cannot_be_honoured_is_refused(lean, tensors, keywords, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        lean.flash_attn_forward(None, *tensors(1, 9), None, **keywords)


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        (Dense(2, 5), lambda x: {"q": x["q"].requires_grad_()}, "no gradient, got q"),
        (Dense(2, 5), lambda x: {"logit_cap": float("nan")}, "logit_cap must be finite, got nan"),
        (Dense(1, 1, queries=2), lambda x: {n: x[n].expand(1, 2, 2**30, 128) for n in ("k_cache", "v_cache")}, "2**31"),
        (Paged((3,)), lambda x: {"k": x["k"].requires_grad_()}, "no gradient, got k"),
        (Paged((3,)), lambda x: {"v": None}, "v must be a tensor, got NoneType"),
        (Paged((3,)), lambda x: {"window_size": 4}, "window_size must be a pair of integers, got 4"),
        (Paged((3,)), lambda x: {"window_size": (-2, 0)}, "window_size[0] must be at least -1, got -2"),
        (Paged((3,), by_head=True), lambda x: {"v_cache": x["v_cache"].contiguous()}, "tokens apart, got strides"),
    ],
)
def test_a_bad_call_launches_nothing(lean, draw, case, changes, message):
    problem = draw(case)
    with counting_launches() as launches, pytest.raises((TypeError, ValueError), match=re.escape(message)):
        problem.call(lean, **changes(problem.arguments))
    assert not launches


@pytest.mark.slow
def test_a_token_without_a_page_is_not_written(lean, draw, device):
    problem = draw(Paged((3, 3, 3), heads=1, kv_heads=1))
    problem.arguments["cache_seqlens"][0] = 2**31 - 1
    problem.arguments["block_table"][1:, 0] = torch.tensor([-1, 10**6], device=device)
    *_, k_cache, v_cache = problem.call(lean)
    assert torch.equal(bits(k_cache), bits(problem.arguments["k_cache"]))
    assert torch.equal(bits(v_cache), bits(problem.arguments["v_cache"]))


@pytest.mark.parametrize("case", [Dense(1, 9), Dense(3, 9, "padded", "sliced"), Dense(2, 9, "least", queries=4)])
def test_a_dense_step_is_two_launches_and_no_copy(lean, draw, case):
    plan = plan_of(lean, draw(case))
    assert [step.name for step in plan.steps] in (["attend_lean", "merge_lean"], ["attend_lean", "merge_few"])
