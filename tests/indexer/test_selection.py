"""Top-k's rules, and the defects reported in other implementations, against answers that are known beforehand."""

import math

import pytest
import torch

from dropin.paths import taking
from dropin.problem import poisoned_allocations
from dropin.suites.indexer.selection import PATTERNS

NAN, INF = math.nan, math.inf


@pytest.fixture(autouse=True)
def on_each_path(device, path):
    torch.manual_seed(0)
    with taking(path), torch.device(device), poisoned_allocations():
        yield


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def choose(indexer, row, k, tie_break=0):
    row = torch.as_tensor(row)
    return indexer.top_k_ragged_transform(row[None], ints([0]), ints([len(row)]), k, tie_break=tie_break)[0].tolist()


def assert_has_best_scores(indexer, row, k):
    chosen = choose(indexer, row, k)
    assert chosen == sorted(set(chosen)) and chosen[0] >= 0
    assert torch.equal(row[chosen].sort(descending=True).values, row.topk(k).values)


@pytest.mark.parametrize(
    ("row", "k", "low", "high"),
    [
        ([NAN, -INF, -NAN, -3e38, INF], 3, [1, 3, 4], [1, 3, 4]),
        ([NAN, -INF, -NAN, NAN], 2, [0, 1], [1, 3]),
        ([-0.0, 0.0, -1e-45, 0.0, -0.0], 2, [0, 1], [3, 4]),
        ([0.0, 1e-45, 2.0, 0.0], 2, [1, 2], [1, 2]),
        ([NAN, 1.0], 3, [0, 1, -1], [0, 1, -1]),
    ],
)
def test_the_order_of_special_scores(indexer, row, k, low, high):
    for api in (indexer, indexer.reference):
        assert [choose(api, row, k, tie_break) for tie_break in (1, 2)] == [low, high]


@pytest.mark.parametrize("columns", [16385, pytest.param(262144, marks=pytest.mark.gpu)])
def test_scores_that_share_one_coarse_bin(indexer, columns):
    assert_has_best_scores(indexer, PATTERNS["clustered"](columns), 2048)


def test_scores_below_the_least_float16(indexer):
    assert_has_best_scores(indexer, PATTERNS["below-half"](3001), 2048)


@pytest.mark.parametrize("columns", [4100, pytest.param(2**20, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("pattern", "takes_last"), [("equal", False), ("nan", False), ("rising", True), ("falling", False)]
)
def test_equal_and_monotonic_rows(indexer, pattern, takes_last, columns):
    first = columns - 2048 if takes_last else 0
    assert choose(indexer, PATTERNS[pattern](columns), 2048) == list(range(first, first + 2048))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [8, 64, 128, 2048])
def test_a_misleading_sample_costs_only_time(indexer, rows):
    """The Gluon kernel samples runs of scores. These are so alike that some bars are too high, and some too low."""
    scores = torch.randn(2048, 2048).repeat_interleave(16, 1) + 1e-3 * torch.randn(2048, 32768)
    lengths = torch.full((2048,), 32768, dtype=torch.int32)
    chosen = torch.cat([indexer.fast_topk_v2(part, lengths[:rows], 2048) for part in scores.split(rows)])
    assert torch.equal(chosen, indexer.reference.fast_topk_v2(scores, lengths, 2048))


def test_bounds_are_clipped_to_the_row(indexer):
    scores = torch.arange(6.0).expand(5, 6)
    lengths, starts = ints([99, -5, 3, 3, 2**31 - 1]), ints([0, 0, -2, 99, 5])
    for api in (indexer, indexer.reference):
        assert api.fast_topk_v2(scores, lengths, 2, starts).tolist() == [[4, 5], [-1, -1], [1, 2], [-1, -1], [0, -1]]


def test_bounds_are_clipped_to_the_table(indexer):
    scores, lengths, table = torch.arange(8.0).expand(6, 8), ints([8] * 6), ints([[7, 3], [5, -1]])
    keywords = {"row_to_batch": ints([0, 0, 1, 2, -1, 0]), "page_table_row_starts": ints([0, 1, 0, 0, 0, -1])}
    expected = [[15, 6, 7], [6, 7, -1], [11, -1, -1], *[[-1] * 3] * 3]
    for api in (indexer, indexer.reference):
        assert api.top_k_page_table_transform(scores, table, lengths, 3, page_size=2, **keywords).tolist() == expected


def test_a_slot_past_32_bits_does_not_wrap(indexer):
    table = ints([[2**30 + 3, 2**29 - 1, 2**31 - 1]])
    slots = indexer.top_k_page_table_transform(torch.ones(1, 12), table, ints([12]), 12, page_size=4)
    assert slots[0].tolist() == [-1] * 4 + list(range(2**31 - 4, 2**31)) + [-1] * 4


def test_requests_may_be_empty_and_rows_may_have_none(indexer):
    scores, table = torch.arange(2.0).expand(5, 2), ints([[0, 1], [2, 3], [4, 5], [6, 7]])
    for api in (indexer, indexer.reference):
        slots = api.fast_topk_transform_fused(scores, ints([2] * 5), table, ints([0, 0, 3, 3, 4]), 1)
        assert slots.flatten().tolist() == [3, 3, 3, 7, -1]


@pytest.mark.parametrize("is_flat", [False, True])
def test_sliced_lengths_and_buffers_with_spare_rows(indexer, is_flat):
    logits = torch.arange(16.0).expand(6, 16).contiguous()[:, :9]
    lengths = ints([[4, 5, 0], [0, 1, 0], [9, 9, 9]])
    seq_lens = lengths[:, 1] if is_flat else lengths[:, :2]
    for api in (indexer, indexer.reference):
        buffer = torch.full((6, 3), 77, dtype=torch.int32)
        assert api.top_k_per_row_decode(logits, 2, seq_lens, buffer[:, :2], 4, 16, 1, 2) is None
        assert buffer.tolist() == [[2, 3, 77], [3, 4, 77], [-1, -1, 77], [0, -1, 77], [77] * 3, [77] * 3]


def test_the_callers_output_is_returned(indexer):
    scores, out = torch.tensor([[1.0, 3.0, 2.0]], requires_grad=True), ints([[9, 9]])
    assert indexer.top_k_ragged_transform(scores, None, ints([3]), 2, out=out) is out
    assert out.tolist() == [[1, 2]]
    assert indexer.top_k_page_table_transform(scores, ints([[5, 6, 7]]), ints([3]), 2, out=out) is out
    assert out.tolist() == [[6, 7]]


def test_no_columns_and_no_choices(indexer):
    assert indexer.fast_topk_v2(torch.empty(1, 0), ints([4]), 2).tolist() == [[-1, -1]]
    assert indexer.fast_topk_v2(torch.ones(1, 4), ints([4]), 0).shape == (1, 0)
