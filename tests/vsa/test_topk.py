"""Top-k is exact for every input. The expected masks come from Python's own sort."""

import math
import random
import typing

import pytest
import torch

from dropin.suites.vsa.inputs import Scores, draw_scores

INF, NAN = math.inf, math.nan
KINDS = typing.get_args(Scores)
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def best_columns(row, topk):
    ranked = sorted(range(len(row)), key=lambda i: (1, 0) if math.isnan(row[i]) else (0, -row[i]))
    return sorted(ranked[:topk])


def columns_of(mask):
    return [row.nonzero().flatten().tolist() for row in mask.cpu().flatten(0, 2)]


def assert_exact(vsa, scores, topk):
    expected = [best_columns(row, topk) for row in scores.flatten(0, 2).tolist()]
    mask = vsa.fused_topk_mask(scores, topk)
    assert (mask.shape, mask.dtype) == (scores.shape, torch.bool)
    assert columns_of(mask) == expected, topk
    assert columns_of(vsa.reference.fused_topk_mask(scores, topk)) == expected, topk
    return expected


def one_row_of_each_kind(columns, dtype, device, kinds=KINDS):
    torch.manual_seed(columns)
    return torch.cat([draw_scores((1, 1, 1, columns), dtype, kind) for kind in kinds], 2).to(device)


@pytest.mark.parametrize(
    ("row", "topk", "expected"),
    [
        ([-1, 0, 0, 2], 2, [1, 3]),
        ([1, 2, 3, INF], 2, [2, 3]),
        ([1, -INF, -INF], 2, [0, 1]),
        ([-INF] * 3, 2, [0, 1]),
        ([NAN, -INF, NAN, 0], 3, [0, 1, 3]),
        ([-0.0, 0.0, -0.0], 1, [0]),
        ([0.5222, 0.5222, 0.8875, 0.5222, 0.5222, 0.5222, 0.8875], 1, [2]),
        ([1, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.2], 4, [0, 1, 2, 3]),
        ([0.5] * 8, 5, [0, 1, 2, 3, 4]),
        (range(32), 4, [28, 29, 30, 31]),
        ([1, 2, 3], 0, []),
        ([1, NAN, 3], 2**70, [0, 1, 2]),
    ],
)
def test_known_rows(vsa, device, row, topk, expected):
    scores = torch.tensor(row, dtype=torch.bfloat16, device=device).view(1, 1, 1, -1)
    assert columns_of(vsa.fused_topk_mask(scores, topk)) == [expected]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("columns", [1, 61])
def test_short_rows(vsa, device, dtype, columns):
    assert_exact(vsa, one_row_of_each_kind(columns, dtype, device), random.Random(str(dtype)).randint(1, columns))


@pytest.mark.parametrize(("columns", "dtype"), [(4097, torch.bfloat16), (20011, torch.bfloat16)], ids=str)
def test_long_rows(vsa, device, columns, dtype):
    assert_exact(vsa, one_row_of_each_kind(columns, dtype, device, ("special", "any-bits")), columns // 2)


@pytest.mark.gpu
@pytest.mark.parametrize("first", [0, 2, 4])
def test_rows_that_start_anywhere(vsa, device, first):
    """Rows whose length and strides allow wide loads, but whose address may not."""
    scores = one_row_of_each_kind(368, torch.bfloat16, device)[..., first : first + 364]
    for topk in (0, 37):
        assert_exact(vsa, scores, topk)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("columns", "dtype"),
    [(columns, torch.bfloat16) for columns in (2, 64, 65, 364, 1024, 1440, 1441, 16384, 16385)]
    + [(columns, dtype) for columns in (1440, 20011) for dtype in DTYPES[1:]],
    ids=str,
)
def test_any_count(vsa, device, columns, dtype):
    scores = one_row_of_each_kind(columns, dtype, device)
    for topk in (1, columns - 1, columns, *random.Random(columns).sample(range(columns), 2)):
        assert_exact(vsa, scores, topk)


@pytest.mark.parametrize("columns", [60, 61, *(pytest.param(n, marks=pytest.mark.gpu) for n in (455, 624, 1440))])
def test_the_operators_indices_are_the_masks(vsa, device, columns):
    scores = one_row_of_each_kind(columns, torch.bfloat16, device)

    def plan_indices(plan, call):
        indices = plan.empty((*call.scores.shape[:3], call.topk), torch.int32)
        vsa.selection.op.select_top(plan, call.scores, indices)
        return indices

    Top = vsa.selection.op.Top
    indices = vsa._runtime.Operation(Top, plan_indices).run(Top(scores, 23))
    assert indices[0, 0].tolist() == [best_columns(row, 23) for row in scores[0, 0].tolist()]
