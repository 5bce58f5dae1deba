"""The comparison bites, and the poison is there."""

import math
from dataclasses import replace

import pytest
import torch

from dropin.parity import ParityError, Tolerance, compare, compare_exactly
from dropin.problem import judge, make_problem, poisoned_allocations
from dropin.suites.flash_mla.cases import Prefill

LOOSE = Tolerance(torch.float32, absolute=1.0, relative=1.0, cosine=1.0)


@pytest.fixture(scope="module")
def kernel(load_kernel):
    return load_kernel("flash-mla")


@pytest.fixture(scope="module")
def problem(kernel, device):
    return make_problem("comparison", Prefill(3, 64, 576, 2048, 4096, invalid=False), kernel, device)


def ideal(kernel, problem, **changes):
    """The best that any kernel could return for the changed arguments."""
    out, max_logits, lse = problem.call(kernel.reference, **changes)
    return [out.bfloat16(), max_logits.float(), lse.float()]


def test_ideal_results_pass(kernel, problem):
    assert 0 < judge(kernel, problem, ideal(kernel, problem)) < 0.5


def test_wrong_softmax_scale_fails(kernel, problem):
    with pytest.raises(ParityError):
        judge(kernel, problem, ideal(kernel, problem, sm_scale=0.5 * 1.001))


def test_wrong_output_scale_fails(kernel, problem):
    out, *statistics = ideal(kernel, problem)
    with pytest.raises(ParityError, match=r"^out: "):
        judge(kernel, problem, [out * 1.01, *statistics])


def test_one_key_dropped_from_one_row_fails(kernel, problem):
    indices = problem.arguments["indices"].clone()
    indices[1, 0, -1] = -1
    with pytest.raises(ParityError):
        judge(kernel, problem, ideal(kernel, problem, indices=indices))


@pytest.mark.parametrize("position", range(3))
def test_unwritten_row_fails(kernel, problem, position):
    results = ideal(kernel, problem)
    with poisoned_allocations():
        partly_written = torch.empty_like(results[position])
    partly_written[:-1] = results[position][:-1]
    results[position] = partly_written
    with pytest.raises(ParityError, match="infinities or NaN"):
        judge(kernel, problem, results)


def test_sampling_reaches_the_last_row_and_finds_nan_in_any(kernel, device, monkeypatch):
    monkeypatch.setattr("dropin.problem._FULLY_COMPARED_ELEMENTS", 0)
    problem = make_problem("sampled", Prefill(500, 1, 512, 64, invalid=False), kernel, device)
    judge(kernel, problem, ideal(kernel, problem))
    for row, value, fault in ((499, 1.0, "beyond the allowance"), (1, math.nan, "holds NaN"), (2, math.inf, "holds")):
        results = ideal(kernel, problem)
        results[0][row, 0, 0] = value
        with pytest.raises(ParityError, match=fault):
            judge(kernel, problem, results)


def test_allowance_is_twice_the_rough_error_plus_four_ulps():
    exact, ulp = torch.tensor([1.5], dtype=torch.float64), 2.0**-23
    assert compare("x", (exact + 10 * ulp).float(), exact, exact - 3 * ulp, LOOSE) == 1
    with pytest.raises(ParityError, match="beyond the allowance"):
        compare("x", (exact + 11 * ulp).float(), exact, exact - 3 * ulp, LOOSE)


@pytest.mark.parametrize(
    "tolerance", [replace(LOOSE, absolute=1e-3, relative=1e-3), replace(LOOSE, cosine=1e-6)], ids=["element", "cosine"]
)
def test_allowance_never_exceeds_upstreams(tolerance):
    exact = torch.ones(4, dtype=torch.float64)
    with pytest.raises(ParityError):
        compare("x", exact.float() + 0.01, exact, exact + 0.5, tolerance)


@pytest.mark.parametrize(("actual", "expected"), [(math.inf, -math.inf), (3e38, math.inf), (0.0, math.nan)])
def test_special_values_match_by_position(actual, expected):
    exact = torch.tensor([expected], dtype=torch.float64)
    assert compare("x", exact.float(), exact, exact, LOOSE) == 0
    with pytest.raises(ParityError, match="infinities or NaN"):
        compare("x", torch.tensor([actual]), exact, exact, LOOSE)


@pytest.mark.parametrize("actual", [torch.zeros(2, 1), torch.zeros(2).half(), torch.tensor([0.0, -0.0])])
def test_exact_comparison_sees_shape_dtype_and_sign(actual):
    with pytest.raises(ParityError):
        compare_exactly("x", actual, torch.zeros(2))


def test_cases_are_seeded_and_poisoned(kernel, device):
    first, again, other = (make_problem("seed", Prefill(4, 1, 512, 64), kernel, device, draw) for draw in (0, 0, 1))
    assert torch.equal(first.arguments["indices"], again.arguments["indices"])
    assert not torch.equal(first.arguments["indices"], other.arguments["indices"])
    assert first.arguments["kv"][0].isnan().all()
