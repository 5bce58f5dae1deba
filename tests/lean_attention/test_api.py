"""Which algorithm a call runs, and the promises that span several calls."""

import inspect
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from dropin.parity import bits
from dropin.paths import taking, watching_launches
from dropin.problem import judge, poisoned_allocations
from dropin.suites.lean_attention.block_tables import BlockTable
from dropin.suites.lean_attention.cases import Attention

from . import cases

_COMMON = "q k_buffer v_buffer o kv_indptr kv_indices attn_logits attn_lse num_kv_splits max_kv_splits"
_SCORES = "v_scale logit_cap=0.0 sinks=None xai_temperature_len=-1"
_MLA = "has_mla=False use_pdl=False"
_MODS = "page_size=1 score_mod=None aux_tensors=None"
_LEAN = "enable_lean=None lean_Mp=None lean_Lp=None lean_Op=None lean_locks=None"
_LAST = "uneven_batch=None stop_at_request_splits=False lse_out=None gate_sink=None"
SGLANG_SIGNATURES = {
    "decode_attention_fwd": f"{_COMMON} sm_scale k_scale {_SCORES} {_MLA} {_MODS} {_LEAN} {_LAST}",
    "decode_attention_fwd_grouped": f"{_COMMON} sm_scale_withk {_SCORES} {_MLA} {_MODS} {_LAST}",
    "decode_attention_fwd_normal": f"{_COMMON} sm_scale_withk {_SCORES} {_MODS} {_LAST}",
}
SHORT = (40, 0)


def parameters_of(function):
    return [str(p.replace(annotation=p.empty)) for p in inspect.signature(function).parameters.values()]


def algorithms_run(lean, problem, **overrides):
    launches = []
    with watching_launches(launches.append):
        problem.call(lean, **overrides)
    works = [launch.arguments["work"] for launch in launches if launch.name.startswith("attend_")]
    return ["lean" if work.chunks is None else "invariant" if work.counts is None else "split" for work in works]


@pytest.mark.parametrize("name", SGLANG_SIGNATURES)
def test_signatures_are_sglangs(lean, name):
    assert parameters_of(getattr(lean, name)) == SGLANG_SIGNATURES[name].split()


@pytest.mark.parametrize(
    "name", [*SGLANG_SIGNATURES, "decode_attention", "decode_attention_fwd_paged", "merge_attention_states"]
)
def test_reference_adds_only_precision(lean, name):
    wanted = [*parameters_of(getattr(lean, name)), "precision=torch.float64"]
    assert parameters_of(getattr(lean.reference, name)) == wanted


@pytest.mark.parametrize(
    ("case", "overrides", "algorithm"),
    [
        (cases.lean(), {}, "lean"),
        (cases.lean(), {"enable_lean": 1}, "lean"),
        (cases.lean(), {"enable_lean": torch.tensor([True])}, "lean"),
        (cases.lean(bias_reach=40, **cases.SCORE_OPTIONS), {}, "lean"),
        (cases.lean(), {"enable_lean": None}, "split"),
        (cases.lean(), {"enable_lean": False}, "split"),
        (cases.lean(), {"lean_locks": None}, "split"),
        (cases.lean(**cases.GATE_AND_LSE), {}, "lean"),
        (BlockTable(()), {}, "lean"),
        (BlockTable((), splits=1), {}, "invariant"),
        (cases.simple(), {}, "lean"),
        (cases.simple(), {"batch_invariant": True}, "invariant"),
    ],
)
@pytest.mark.slow
def test_choice_of_algorithm(lean, draw, path, monkeypatch, case, overrides, algorithm):
    monkeypatch.setenv("SGLANG_DISABLE_LEAN_ATTENTION", "1")  # the server reads this; the kernels must not
    with taking(path):
        assert algorithms_run(lean, draw(replace(case, lengths=(5,))), **overrides) == [algorithm]


@pytest.mark.parametrize("case", [cases.lean, cases.split], ids=["lean", "split"])
@pytest.mark.slow
def test_hints_change_no_bit(lean, draw, case):
    problem = draw(case(lengths=SHORT))
    [plain] = problem.call(lean)
    hints = {"page_size": 16, "use_pdl": True, "uneven_batch": torch.ones_like(problem.arguments["num_kv_splits"])}
    hints["stop_at_request_splits"] = True
    hints["aux_tensors"] = [torch.full_like(problem.arguments["q"], torch.nan)]  # which only a score_mod would read
    assert lean.decode_attention_fwd(**problem.arguments | hints) is None
    assert torch.equal(problem.arguments["o"], plain)


@pytest.mark.parametrize(
    "case",
    [cases.lean(heads=2), cases.split(), cases.split(heads=2), Attention("grouped", SHORT, heads=2)],
    ids=["lean", "split", "split-mha-reads-v_buffer", "grouped-mha"],
)
def test_has_mla_with_a_separate_v_buffer(lean, draw, case):
    problem = draw(replace(case, lengths=SHORT, has_mla=True))
    if case.route != "split" or case.heads != case.kv_heads:
        problem.arguments["v_buffer"].fill_(torch.nan)
    [out] = problem.call(lean)
    assert out.isfinite().all()
    judge(lean, problem, [out])


@pytest.mark.slow
def test_decode_attention_reads_an_mla_cache_once(lean, draw):
    problem = draw(cases.simple(lengths=SHORT, **cases.MLA))
    keys, values = problem.arguments["k_cache"], problem.arguments["v_cache"]
    launches = []
    with watching_launches(launches.append):
        for v_cache in (values, values.clone(), keys[..., 64:], values):
            problem.call(lean, v_cache=v_cache)
    assert [launch.name == "attend_latent" or launch.arguments["FORM"].lead_is_value for launch in launches[::2]] == [
        True,
        False,
        False,
        True,
    ]


@pytest.mark.slow
def test_decode_attention_defaults(lean, draw):
    problem = draw(cases.simple(lengths=SHORT))
    problem.arguments = dict(problem.tensors())
    del problem.outputs["lse"]
    out = lean.decode_attention(*problem.arguments.values())
    judge(lean, problem, [out])
    assert torch.equal(out, problem.call(lean, sm_scale=128**-0.5)[0])


@pytest.mark.parametrize("pair", cases.FP8_PAIRS.values(), ids=cases.FP8_PAIRS)
@pytest.mark.gpu
def test_every_fp8_code_is_widened_exactly(lean, draw, device, path, pair):
    """A request's only token is its output. Each code takes every place in a word, and a NaN spoils no neighbour."""
    problem = draw(cases.lean(lengths=(1,) * 4, **pair))
    given = problem.arguments
    codes = torch.stack([torch.arange(256, device=device).roll(n) for n in range(4)]).byte().view(4, 2, 128)
    bits(given["v_buffer"])[given["kv_indices"][given["kv_indptr"][:4]]] = bits(codes.view(pair["kv_dtype"]))
    with taking(path):
        [out] = problem.call(lean, v_scale=1.0)
    values = codes.view(pair["kv_dtype"]).to(out.dtype).repeat_interleave(4, 1)
    finite = values.isfinite()
    assert torch.equal(out.isfinite(), finite) and torch.equal(out[finite], values[finite])


@pytest.mark.parametrize("route", ["split", "invariant"])
@pytest.mark.parametrize(
    "model",
    [{"heads": 4, "kv_heads": 1}, pytest.param(cases.MLA | {"heads": 40}, marks=pytest.mark.gpu)],
    ids=["gqa", "mla"],
)
@pytest.mark.slow
def test_bits_do_not_depend_on_the_neighbours(lean, draw, device, route, model):
    lengths = (3000, 0, 17777, *range(200)) if device == "cuda" else (40, 0, 600)
    problem = draw(Attention(route, lengths, splits=3, has_mla="layout" in model, **model, **cases.SCORE_OPTIONS))
    given = problem.arguments
    start, end = given["kv_indptr"][2:4].tolist()

    together = problem.call(lean)
    if route == "split":
        given["o"] = given["o"][:1]
        given["num_kv_splits"][1:] = 1
    indptr, indices = given["kv_indptr"][2:4] - start, given["kv_indices"][start:end]
    alone = problem.call(lean, q=given["q"][2:3], kv_indptr=indptr, kv_indices=indices)

    for batched, single in zip(together, alone, strict=True):
        assert torch.equal(bits(batched[2:3]), bits(single))


@pytest.mark.parametrize(
    "model",
    [{"heads": 2, "kv_heads": 1, "head_size": 64}, pytest.param(cases.MLA | {"heads": 40}, marks=pytest.mark.gpu)],
    ids=["gqa", "mla"],
)
@pytest.mark.slow
def test_rounds_of_requests_change_no_bit(lean, draw, device, path, fresh_plans, monkeypatch, model):
    """Batch invariance takes them when its scratch would be too large. Spare indices add rounds that stay empty."""
    lengths = (600, 0, 30, 5, 130) * (200 if device == "cuda" else 1) + (40_000,) * (device == "cuda")
    problem = draw(Attention("invariant", lengths, **model))
    indices = torch.nn.functional.pad(problem.arguments["kv_indices"], (0, 12 * sum(lengths)))
    with taking(path):
        together = problem.call(lean)
        monkeypatch.setattr(lean.decode.rounds, "_MOST_CHUNK_BYTES", 1)
        lean._runtime.operation.forget_plans()
        assert len(algorithms_run(lean, problem, kv_indices=indices)) > 2
        with poisoned_allocations():
            assert all(map(torch.equal, together, problem.call(lean, kv_indices=indices)))


@pytest.mark.parametrize("route", ["lean", "split", "simple"])
@pytest.mark.parametrize("sinks", [None, cases.FP32])
def test_no_tokens_at_all_gives_zeros(lean, draw, route, sinks):
    problem = draw(Attention(route, (0, 0), sinks=sinks, programs=2, splits=1))
    given = problem.arguments
    given |= {name: given[name][:0] for name in given if name.startswith(("k_b", "v_b", "k_c", "v_c", "kv_indices"))}
    given["kv_indptr"].zero_()
    results = problem.call(lean)
    assert not results[0].any()
    judge(lean, problem, results)


@pytest.mark.parametrize("route", ["lean", "split", "simple", "invariant"])
@pytest.mark.parametrize("shape", [{"lengths": ()}, {"lengths": (3,), "heads": 0}], ids=["no-requests", "no-heads"])
def test_empty_output_launches_nothing(lean, draw, route, shape):
    problem = draw(Attention(route, **shape))
    assert algorithms_run(lean, problem) == []
    assert problem.call(lean)[0].shape == problem.arguments["q"].shape


@pytest.mark.parametrize("dtype", [cases.BF16, cases.FP16], ids=str)
@pytest.mark.parametrize("kv_dtype", [cases.E4M3, cases.E5M2, cases.E4M3FNUZ], ids=str)
def test_every_finite_fp8_value_is_read_exactly(lean, device, path, dtype, kv_dtype):
    codes = torch.arange(256, dtype=torch.uint8)
    codes[~codes.view(kv_dtype).float().isfinite()] = 0
    values = codes.view(kv_dtype).view(1, 2, 128).to(device)
    indptr = torch.tensor([0, 1], dtype=torch.int32, device=device)
    q = torch.zeros(1, 8, 128, dtype=dtype, device=device)
    with taking(path):
        out = lean.decode_attention(q, values, values, indptr, indptr[:1])
    assert torch.equal(out.float(), values.float().repeat_interleave(4, 1))


@triton.jit
def windowed(qk, q_pos, kv_pos, q_idx, head, mask, Aux0, aux0_stride_t, aux0_stride_h, aux0_len):
    """Uses every argument, and hides whole blocks and whole chunks of tokens."""
    offsets = q_idx * aux0_stride_t + head * aux0_stride_h + kv_pos % aux0_len
    factors = tl.load(Aux0 + offsets, mask=mask, other=0).to(tl.float32)
    return tl.where(q_pos - kv_pos < 20, qk * factors, float("-inf"))


def windowed_in_torch(scores, q_pos, kv_pos, q_idx, aux):
    return (scores * aux[q_idx][:, kv_pos % aux.shape[2]]).where(q_pos - kv_pos < 20, -torch.inf)


@pytest.mark.parametrize("case", [cases.lean, cases.split], ids=["lean", "split"])
def test_own_score_mod(lean, draw, case):
    problem = draw(case(lengths=(7, 600), bias_reach=11))
    problem.arguments["score_mod"], problem.reference_arguments["score_mod"] = windowed, windowed_in_torch
    judge(lean, problem, problem.call(lean))


@pytest.mark.slow
def test_compiled_call_follows_a_change_of_score_mod(lean, draw, compile_whole):
    problem = draw(cases.simple(lengths=(40,), bias_reach=11))
    compiled = compile_whole(lean.decode_attention)
    for score_mod in (windowed, lean.relative_bias_score_mod):
        out, _ = problem.call_function(compiled, score_mod=score_mod)
        assert torch.equal(out, problem.call(lean, score_mod=score_mod)[0])


@pytest.mark.slow
def test_batch_size_can_be_symbolic(lean, draw, compile_whole):
    compiled = compile_whole(lean.decode_attention_fwd)
    for batch, stance in ((2, "default"), (3, "default"), (5, "fail_on_recompile")):
        problem = draw(cases.lean(lengths=(9,) * batch, programs=2))
        with torch.compiler.set_stance(stance):
            judge(lean, problem, problem.call_function(compiled))


def test_reference_agrees_with_torchs_attention(lean, draw):
    given = draw(cases.simple(lengths=(50,))).arguments
    slots = given["kv_indices"][given["kv_indptr"][0] : given["kv_indptr"][1]].long()
    k, v = (given[f"{name}_cache"][slots].double().transpose(0, 1) * given[f"{name}_scale"] for name in "kv")
    expected = torch.nn.functional.scaled_dot_product_attention(
        given["q"].double()[:, :, None], k[None], v[None], scale=given["sm_scale"], enable_gqa=True
    )
    torch.testing.assert_close(lean.reference.decode_attention(**given)[0], expected[:, :, 0], atol=1e-13, rtol=0)
