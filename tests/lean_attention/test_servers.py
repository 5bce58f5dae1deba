"""What SGLang's and vLLM's calls need beyond parity, and which refusals send them to their own kernels."""

import pytest
import torch

from dropin.problem import judge
from dropin.suites.lean_attention.block_tables import BlockTable

from . import cases
from .test_bad_input import assert_refused, padded

SGLANG = cases.lean(lengths=(5, 9), **cases.GATE_AND_LSE)
VLLM = BlockTable((5, 20))


def with_gaps_between_pages(cache):
    return padded(cache.flatten(1)).unflatten(1, cache.shape[1:])


@pytest.mark.parametrize(
    ("case", "name", "spoil", "message"),
    [
        (SGLANG, "q", lambda q: q.to(cases.E4M3), "q must be .* got torch.float8_e4m3fn"),
        (SGLANG, "k_buffer", torch.Tensor.float, "k_buffer must be .* got torch.float32"),
        (SGLANG, "v_buffer", lambda v: v.to(cases.E4M3), "v_buffer must be .* got torch.float8"),
        (SGLANG, "v_buffer", lambda v: v.repeat(1, 1, 9), "v_buffer's last dimension .* got 1152"),
        (SGLANG, "o", torch.Tensor.half, "o must be .* got torch.float16"),
        (SGLANG, "kv_indptr", torch.Tensor.long, "kv_indptr must be .* got torch.int64"),
        (SGLANG, "attn_lse", padded, "attn_lse must be contiguous, or sliced as attn_logits is"),
        (SGLANG, "lean_Op", lambda x: x[..., :64], "lean_Op must have at least 128 channels"),
        (SGLANG, "lean_Lp", lambda _: None, "lean_Lp must be a tensor"),
        (SGLANG, "lse_out", torch.Tensor.bfloat16, "lse_out must be torch.float32, got torch.bfloat16"),
        (VLLM, "q", lambda q: q.to(cases.E4M3), "q must be .* got torch.float8_e4m3fn"),
        (VLLM, "lse", torch.Tensor.bfloat16, "lse must be torch.float32, got torch.bfloat16"),
        (VLLM, "lse", padded, "lse must be contiguous"),
        (VLLM, "k_buffer", with_gaps_between_pages, "k_buffer and v_buffer must have pages the same whole number"),
        (VLLM, "k_scale", float, "k_scale must be a tensor or None, got 1.25"),
        (VLLM, "req_to_token", lambda x: x.new_empty(2, 2**23 + 1), r"at most 2\*\*28, got 2 and 134217744"),
    ],
)
def test_what_the_upstream_may_take_is_unsupported(lean, draw, case, name, spoil, message):
    problem = draw(case)
    problem.arguments[name] = spoil(problem.arguments[name])
    assert assert_refused(lean, problem, (TypeError, ValueError), message)


@pytest.mark.parametrize(
    ("case", "name", "spoil", "message"),
    [
        (SGLANG, "q", torch.Tensor.int, "q must be .* got torch.int32"),
        (SGLANG, "o", lambda o: o[:1], "o must have shape"),
        (SGLANG, "lse_out", lambda x: x[:1].expand_as(x), "lse_out is written"),
        (SGLANG, "gate_sink", lambda pair: pair[0], "gate_sink must be a pair of tensors, got Tensor"),
        (SGLANG, "gate_sink", lambda pair: pair * 2, "gate_sink must be a pair of tensors, got 4 items"),
        (SGLANG, "gate_sink", lambda pair: (None, pair[1]), "gate_sink must be a pair of tensors, got None"),
        (SGLANG, "gate_sink", lambda pair: pair[::-1], r"gate_sink\[0\] must have shape \[rows, 1024\], got \[2, 8\]"),
        (SGLANG, "gate_sink", lambda pair: (pair[0], pair[1][:1]), r"gate_sink\[1\] must have a length of at least 2"),
        (cases.lean(lengths=(5,), gated=True, sinks=cases.FP32), "sinks", lambda x: x, "sinks must be None"),
        (VLLM, "page_size", lambda _: 8, "k_buffer must hold whole pages of page_size = 8"),
        (VLLM, "num_kv_splits", lambda _: 3, r"attn_logits must have shape \[rows, 8, 3, 129\]"),
        (VLLM, "sm_scale", lambda _: None, "sm_scale must be a real number, got None"),
        (VLLM, "sliding_window", lambda _: 1.5, "sliding_window must be an integer, got 1.5"),
    ],
)
def test_a_bad_argument_is_a_plain_error(lean, draw, case, name, spoil, message):
    problem = draw(case)
    problem.arguments[name] = spoil(problem.arguments[name])
    assert not assert_refused(lean, problem, (TypeError, ValueError), message)


@pytest.mark.parametrize("case", [cases.lean, cases.split], ids=["lean", "split"])
def test_scratch_sliced_to_fewer_splits(lean, draw, case):
    problem = draw(case(lengths=(40, 3), heads=2, kv_heads=1, splits=4, writes_lse=True))
    given = problem.arguments
    whole = given["attn_lse"].fill_(-torch.inf)
    given |= {"attn_logits": given["attn_logits"][:, :, :2], "attn_lse": whole[:, :, :2], "max_kv_splits": 2}
    out, lse = problem.call(lean)
    judge(lean, problem, [out, lse])
    torch.testing.assert_close(whole[:2].logsumexp(2), lse)
