"""Bad input is named, and refused before anything is launched."""

from dataclasses import replace

import pytest
import torch

from dropin.paths import watching_launches
from dropin.suites.lean_attention.cases import Merge

from . import cases

CALL = cases.lean(lengths=(5, 9), splits=2, sinks=cases.FP32, bias_reach=4)


def every_other_channel(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


def padded(tensor):
    return torch.nn.functional.pad(tensor, (0, 1))[..., :-1]


def assert_refused(lean, problem, error, message):
    """Returns whether the error says that the upstream may take the call."""
    launches = []
    with watching_launches(launches.append), pytest.raises(error, match=message) as raised:
        getattr(lean, problem.function)(**problem.arguments)
    assert launches == []
    written = [problem.arguments.get(name) for name in ("o", *problem.scratch)]
    assert all(t.isnan().all() for t in written if isinstance(t, torch.Tensor) and t.is_floating_point())
    return isinstance(raised.value, NotImplementedError)


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("q", lambda q: q[0], ValueError, r"q must have shape .* got \[8, 128\]"),
        ("q", torch.Tensor.double, TypeError, "q must be .* got torch.float64"),
        ("q", every_other_channel, ValueError, "q must be contiguous in its last"),
        ("q", lambda q: q[:, :7], ValueError, "q's heads must be a multiple of k_buffer's, got 7 and 2"),
        ("k_buffer", lambda k: k[None], ValueError, r"k_buffer must have shape .* got \[1, "),
        ("k_buffer", lambda k: k[..., :64], ValueError, r"k_buffer must have shape \[slots, kv_heads, 128\]"),
        ("k_buffer", torch.Tensor.half, TypeError, "k_buffer must be .* got torch.float16"),
        ("k_buffer", lambda k: k.to("meta"), ValueError, "k_buffer must be on .* got meta"),
        ("v_buffer", lambda v: v[None], ValueError, "v_buffer must have shape"),
        ("v_buffer", lambda v: v[1:], ValueError, "v_buffer must have shape"),
        ("v_buffer", lambda v: v.to(cases.E4M3), TypeError, "v_buffer must be torch.bfloat16, got torch.float8"),
        ("v_buffer", lambda v: v.repeat(1, 1, 9), ValueError, "v_buffer's last dimension .* 1024, got 1152"),
        ("v_buffer", lambda v: v[..., :0], ValueError, "v_buffer's last dimension .* got 0"),
        ("o", lambda o: o[:1], ValueError, r"o must have shape \[2, 8, 128\], got \[1, 8, 128\]"),
        ("o", torch.Tensor.half, TypeError, "o must be .* got torch.float16"),
        ("o", lambda o: o[:1].expand_as(o), ValueError, r"o is written.* got strides \(0,"),
        ("kv_indptr", lambda x: x[:2], ValueError, r"kv_indptr must have a length of at least 3, got shape \[2\]"),
        ("kv_indptr", torch.Tensor.long, TypeError, "kv_indptr must be torch.int32"),
        ("kv_indices", torch.Tensor.tolist, TypeError, "kv_indices must be a tensor, got list"),
        ("kv_indices", every_other_channel, ValueError, "kv_indices must be contiguous"),
        ("attn_logits", lambda x: x[:1], ValueError, "attn_logits must have a length of at least 2"),
        ("attn_logits", padded, ValueError, "attn_logits must have strides that are multiples of 128"),
        ("attn_logits", torch.Tensor.bfloat16, TypeError, "attn_logits must be torch.float32"),
        ("attn_lse", lambda x: x.flatten()[:31], ValueError, r"attn_lse must hold at least 32 .* \[31\]"),
        ("attn_lse", padded, ValueError, "attn_lse must be contiguous"),
        ("attn_lse", lambda _: None, TypeError, "attn_lse must be a tensor, got NoneType"),
        ("num_kv_splits", lambda x: x[:1], ValueError, "num_kv_splits must have a length of at least 2"),
        ("max_kv_splits", lambda _: 1, ValueError, "max_kv_splits = 1 splits, got 2"),
        ("max_kv_splits", lambda _: 3, ValueError, r"max_kv_splits = 3 splits, got shape \[3, 8, 2, 128\]"),
        ("max_kv_splits", lambda _: 0, ValueError, "max_kv_splits must be at least 1, got 0"),
        ("max_kv_splits", lambda _: 65536, ValueError, "max_kv_splits must be at most 65535, got 65536"),
        ("max_kv_splits", float, TypeError, "max_kv_splits must be an integer, got 2.0"),
        ("sm_scale", lambda _: None, TypeError, "sm_scale must be a real number, got None"),
        ("sm_scale", torch.tensor, TypeError, "sm_scale must be a real number, got tensor"),
        ("k_scale", lambda _: torch.tensor(2), TypeError, "k_scale must be .* floating-point tensor, got torch.int64"),
        ("k_scale", lambda _: torch.ones(2), ValueError, r"k_scale must have one element, got shape \[2\]"),
        ("v_scale", lambda _: torch.ones(0), ValueError, r"v_scale must have one element, got shape \[0\]"),
        ("v_scale", lambda _: torch.ones((), device="meta"), ValueError, "v_scale must be on .* got meta"),
        ("v_scale", str, TypeError, "v_scale must be a real number, got '0.75'"),
        ("logit_cap", lambda _: None, TypeError, "logit_cap must be a real number"),
        ("sinks", lambda x: x[:2], ValueError, r"sinks must have shape \[8\], got \[2\]"),
        ("xai_temperature_len", lambda _: 1, ValueError, "xai_temperature_len must be at least 2.* got 1"),
        ("page_size", lambda _: 0, ValueError, "page_size must be at least 1, got 0"),
        ("score_mod", lambda _: abs, TypeError, "score_mod must be a @triton.jit function, got <built-in"),
        ("aux_tensors", lambda _: None, TypeError, "aux_tensors .* got NoneType"),
        ("aux_tensors", lambda x: x * 2, ValueError, "aux_tensors to hold exactly one tensor, got 2"),
        ("aux_tensors", lambda x: [x[0][:1]], ValueError, r"aux_tensors\[0\] must have a length of at least 2"),
        ("aux_tensors", lambda x: [every_other_channel(x[0])], ValueError, r"aux_tensors\[0\] must be contiguous"),
        ("lean_Mp", lambda x: x[:0], ValueError, "lean_Mp must have a length of at least 1"),
        ("lean_Lp", lambda _: None, TypeError, "lean_Lp must be a tensor .* got None"),
        ("lean_Lp", lambda x: x[:4], ValueError, r"lean_Lp must have shape \[5, 16\], got \[4, 16\]"),
        ("lean_Op", lambda x: x[..., :64], ValueError, "lean_Op must have at least 128 channels"),
        ("lean_Op", padded, ValueError, "lean_Op must be contiguous"),
        ("lean_locks", torch.Tensor.float, TypeError, "lean_locks must be torch.int32"),
    ],
)
def test_decode_attention_fwd(lean, draw, name, spoil, error, message):
    problem = draw(CALL)
    problem.arguments[name] = spoil(problem.arguments[name])
    assert_refused(lean, problem, error, message)


@pytest.mark.parametrize(
    ("changes", "overrides", "error", "message"),
    [
        ({"head_size": 1025}, {}, ValueError, "q's last dimension must be from 1 to 1024, got 1025"),
        ({"head_size": 64, "value_size": 128, "has_mla": True}, {}, ValueError, "has_mla .* got 128 and 64"),
        ({"route": "grouped"}, {"max_kv_splits": 3}, ValueError, "max_kv_splits = 3"),
        ({"route": "normal"}, {"sm_scale_withk": None}, TypeError, "sm_scale_withk must be a real number"),
        ({"route": "simple"}, {"v_cache": None}, TypeError, "v_cache must be a tensor"),
        ({"route": "simple"}, {"sm_scale": "1"}, TypeError, "sm_scale must be a real number, got '1'"),
        ({"route": "simple"}, {"out_dtype": cases.FP16}, TypeError, "out_dtype .* got torch.float16"),
    ],
)
def test_other_calls(lean, draw, changes, overrides, error, message):
    problem = draw(replace(CALL, **changes))
    problem.arguments |= overrides
    assert_refused(lean, problem, error, message)


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("outputs", list, TypeError, "outputs must be a tensor, got list"),
        ("outputs", lambda x: x[..., :0], ValueError, "outputs' last dimension .* got 0"),
        ("lses", lambda x: x[:2], ValueError, r"lses must have shape \[3, 2, 4\], got \[2, 2, 4\]"),
        ("outputs", lambda x: x[:, :, None], ValueError, r"lses must have shape \[3, 2, 4, 1\], got \[3, 2, 4\]"),
        ("lses", torch.Tensor.half, TypeError, "lses must be torch.float32"),
    ],
)
def test_merge_attention_states(lean, draw, name, spoil, error, message):
    problem = draw(Merge(3, 2, 4, 16))
    problem.arguments[name] = spoil(problem.arguments[name])
    assert_refused(lean, problem, error, message)


SCALES = {
    "lean": "sm_scale k_scale v_scale logit_cap",
    "grouped": "sm_scale_withk v_scale logit_cap",
    "normal": "sm_scale_withk v_scale logit_cap",
    "simple": "sm_scale k_scale v_scale logit_cap",
}
FLAGS = {
    "lean": "has_mla use_pdl enable_lean stop_at_request_splits",
    "grouped": "has_mla use_pdl",
    "simple": "batch_invariant return_lse",
}


def each_name(table):
    return pytest.mark.parametrize(("route", "name"), [(key, name) for key in table for name in table[key].split()])


@each_name(SCALES)
def test_a_scale_that_float32_cannot_hold(lean, draw, route, name):
    problem = draw(replace(CALL, route=route))
    for value in (torch.nan, torch.inf, -torch.inf, 1e39):
        problem.arguments[name] = value
        assert_refused(lean, problem, ValueError, rf"{name}\b.* must be (finite|at most 2\*\*120).* got")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"sm_scale": 1e20, "k_scale": -1e20}, r"sm_scale \* k_scale must be .* got -1e\+40"),
        ({"sm_scale": 1e200, "k_scale": 1e200}, r"sm_scale \* k_scale must be .* got inf"),
        ({"logit_cap": 1e-50}, "logit_cap is too small .* got 1e-50"),
        ({"sm_scale": 1e20, "logit_cap": 1e-20}, "logit_cap is too small .* got 1e-20"),
    ],
)
def test_scales_that_overflow_together(lean, draw, overrides, message):
    problem = draw(CALL)
    problem.arguments |= overrides
    assert_refused(lean, problem, ValueError, message)


@each_name(FLAGS)
def test_a_flag_with_many_elements(lean, draw, device, route, name):
    problem = draw(replace(CALL, route=route))
    problem.arguments[name] = torch.ones(2, dtype=torch.bool, device=device)
    assert_refused(lean, problem, TypeError, rf"{name} must be True or False, got a Tensor of shape \[2\]")
