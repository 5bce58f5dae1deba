"""What split-K and Lean leave in the caller's scratch, and what they tolerate there."""

import math
from dataclasses import replace

import pytest
import torch

from dropin.parity import bits, compare
from dropin.paths import taking
from dropin.problem import judge
from dropin.suites.lean_attention.cases import LSE_TOLERANCE, output_tolerance
from dropin.suites.lean_attention.inputs import nans

from . import cases


def references(lean, problem, **overrides):
    """`(out, lse)` without v_scale or the sink: in float64, then in q's precision."""
    given = problem.arguments
    names = ("q", "kv_indptr", "kv_indices", "sm_scale", "k_scale", "logit_cap", "xai_temperature_len")
    arguments = {name: given[name] for name in names} | {"k_cache": given["k_buffer"], "v_cache": given["v_buffer"]}
    return [
        lean.reference.decode_attention(**arguments | overrides, return_lse=True, precision=precision)
        for precision in (torch.float64, problem.precision)
    ]


@pytest.mark.slow
def test_split_k_stores_each_chunk_and_nothing_else(lean, draw, device):
    lengths, counts = (130, 0, 33, 100), (4, 2, 4, 1)
    problem = draw(cases.split(lengths=lengths, splits=4, logit_cap=2.0, sinks=cases.FP32))
    given = problem.arguments
    given["num_kv_splits"][:4] = torch.tensor(counts)

    judge(lean, problem, problem.call(lean))

    written = torch.zeros(given["attn_lse"].shape, dtype=torch.bool, device=device)
    for request, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        if length:
            size = math.ceil(math.ceil(length / count) / 32) * 32
            bounds = given["kv_indptr"][request] + torch.tensor([*range(0, length, size), length], device=device)
            chunks = len(bounds) - 1
            exact, rough = references(lean, problem, q=given["q"][request].expand(chunks, -1, -1), kv_indptr=bounds)
            outputs, lses = (given[name][request, :, :chunks].transpose(0, 1) for name in ("attn_logits", "attn_lse"))
            compare("attn_logits", outputs, exact[0], rough[0], output_tolerance(torch.float32))
            compare("attn_lse", lses, exact[1], rough[1], LSE_TOLERANCE)
            written[request, :, :chunks] = True
    assert given["attn_lse"][~written].isnan().all() and given["attn_logits"][~written].isnan().all()


@pytest.mark.parametrize(("case", "filling"), [(cases.split, -math.inf), (cases.lean, math.nan)], ids=["split", "lean"])
@pytest.mark.slow
def test_attn_lse_is_flat_and_sums_to_the_lse(lean, draw, device, path, case, filling):
    problem = draw(case(splits=3, **cases.SCORE_OPTIONS))
    # One spare head and one spare split widen the strides that attn_lse follows.
    with torch.device(device):
        problem.arguments["attn_logits"] = nans(3, 9, 4, 128)[:, :8, :3]
        problem.arguments["attn_lse"] = oversized = torch.full((3, 9, 4, 2), filling)

    with taking(path):
        judge(lean, problem, problem.call(lean))

    entries = oversized.view(2, 3, 9, 4)[0, :, :8, :3]
    exact, rough = references(lean, problem)
    compare("attn_lse", entries.logsumexp(2), exact[1], rough[1], LSE_TOLERANCE)
    entries.fill_(filling)
    assert torch.equal(bits(oversized), bits(torch.full_like(oversized, filling)))


@pytest.mark.parametrize(("count", "clamped"), [(9, 2), (0, 1), (-3, 1)])
@pytest.mark.slow
def test_split_count_out_of_range_drops_no_token(lean, draw, count, clamped):
    problem = draw(cases.split(lengths=(300,), splits=2))
    counts = problem.arguments["num_kv_splits"]
    [out] = problem.call(lean, num_kv_splits=torch.full_like(counts, count))
    judge(lean, problem, [out])
    assert torch.equal(out, problem.call(lean, num_kv_splits=torch.full_like(counts, clamped))[0])


@pytest.mark.gpu
def test_split_k_bits_do_not_depend_on_max_kv_splits(lean, draw):
    """Few and many splits are compiled with different pipelines."""
    problem = draw(replace(cases.split(lengths=(3000, 70), splits=32), route="grouped"))
    problem.arguments["num_kv_splits"].fill_(8)
    few, many = (problem.call(lean, max_kv_splits=most)[0].clone() for most in (8, 32))
    assert torch.equal(few, many)


def test_grouped_uses_only_max_kv_splits_of_wider_scratch(lean, draw):
    problem = draw(replace(cases.split(lengths=(130,), splits=4), route="grouped"))
    judge(lean, problem, problem.call(lean, max_kv_splits=2))
    assert problem.arguments["attn_lse"][0].isnan().tolist() == [[False, False, True, True]] * 8


@pytest.mark.parametrize("case", [cases.lean(), cases.PARITY["lean-unaligned-d80-v48"]], ids=["d128", "v48"])
@pytest.mark.slow
def test_lean_stays_within_its_scratch(lean, draw, path, case):
    problem = draw(case)
    margins = []
    for name in problem.scratch:
        tensor = problem.arguments[name]
        before, inside, after = tensor.new_full((3, *tensor.shape), 7.0)
        problem.arguments[name] = inside
        margins += [before, after]

    with taking(path):
        judge(lean, problem, problem.call(lean))

    assert all((margin == 7).all() for margin in margins)


@pytest.mark.slow
def test_layers_share_dirty_scratch_and_locks(lean, draw, path):
    """The second layer has other lengths and narrower values."""
    first = draw(cases.lean(lengths=(600, 40)))
    second = draw(cases.lean(lengths=(0, 290, 5), head_size=64, index_dtype=torch.int64, out_dtype=cases.FP32))
    second.arguments |= {name: value for name, value in first.arguments.items() if name.startswith("lean_")}

    with taking(path):
        results = [problem.call(lean) for problem in (first, second, first)]

    judge(lean, first, results[0])
    judge(lean, second, results[1])
    assert torch.equal(results[0][0], results[2][0])
    assert not first.arguments["lean_locks"].any()


@pytest.mark.gpu
def test_scratch_past_2_to_the_31_elements(lean, draw, device):
    """It takes 8 GiB, of which only the first and last rows are touched."""
    for case in (cases.split, cases.lean):
        problem = draw(case(lengths=(70, 3000), splits=2))
        problem.arguments["attn_logits"] = torch.empty_strided((2, 8, 2, 128), (1 << 31, 256, 128, 1), device=device)
        problem.arguments["attn_lse"] = torch.empty((1 << 24) + 16, device=device)
        judge(lean, problem, problem.call(lean))
        del problem
