"""The one call: its chunks, its memory, its agreement with the two steps, and what it refuses."""

from dataclasses import replace

import pytest
import torch

from dropin.problem import judge, poisoned_allocations
from dropin.suites.indexer.lookup import FP8, Select, SelectPaged
from dropin.timing import peak_memory

from .lookup_cases import LENGTHS, dense, small, small_paged

GIB = 1 << 30


def planned(indexer, function, *arguments, **keywords):
    with indexer._runtime.rehearsal.rehearsing() as plans:
        function(*arguments, **keywords)
    [plan] = plans
    return plan


def operations(plan):
    return [choice.operation for choice in plan.choices]


def hollow(device, dtype, *shape):
    """One row's memory, repeated: enough to plan with."""
    return torch.zeros(shape[-1], device=device).to(dtype).expand(shape)


def scratch_bytes(plan):
    return sum(int(operand.buffer.nbytes) for operand in plan.allocated if operand.buffer is not plan.results.buffer)


def test_8192_queries_over_300000_keys_plan_under_a_gibibyte(indexer, device):
    kv = hollow(device, FP8, 300_000, 128), torch.zeros(300_000, device=device)
    q, weights, bounds = (
        hollow(device, dtype, 8192, *rest) for dtype, *rest in ((FP8, 64, 128), (torch.float32, 64), (torch.int32,))
    )
    plan = planned(indexer, indexer.select_keys, q, kv, weights, bounds, bounds)
    assert scratch_bytes(plan) + 8192 * 2048 * 4 < GIB


@pytest.mark.parametrize(("batch", "queries"), [(4096, 2), (2, 4096)])
def test_a_wide_table_plans_under_a_gibibyte(indexer, device, batch, queries):
    q, weights = hollow(device, FP8, batch, queries, 64, 128), hollow(device, torch.float32, batch * queries, 64)
    cache, table = (
        torch.zeros(1, 64, 1, 132, dtype=torch.uint8, device=device),
        hollow(device, torch.int32, batch, 4700),
    )
    plan = planned(indexer, indexer.select_paged_keys, q, cache, weights, table[:, 0], table)
    assert scratch_bytes(plan) + 8192 * 2048 * 4 < GIB


@pytest.mark.gpu
def test_8192_queries_over_300000_keys_run_under_a_gibibyte(indexer, draw):
    problem, results = draw(Select(((8192, 300_000),))), []
    assert peak_memory(lambda: results.extend(problem.call(indexer))) < GIB
    sample = {name: tensor[::127] for name, tensor in problem.tensors().items()}
    judge(indexer, replace(problem, arguments=problem.arguments | sample), [results[0][::127]])


@pytest.mark.parametrize(
    ("case", "rows", "chunks"),
    [
        (small(((7, 30), (3, 20)), has_offsets=True), 4, 3),
        (small_paged(LENGTHS, 2, slot_page_size=5), 7, 2),
        (small_paged((40, 20), 3, all_lengths=False, has_first_keys=True), 2, 4),
        (dense(LENGTHS, as_positions=True), 3, 2),
        (dense((40, 20), 2, has_first_keys=True), 0, 4),
    ],
)
def test_chunks_change_nothing(indexer, draw, monkeypatch, fresh_plans, case, rows, chunks):
    monkeypatch.setattr(indexer.lookup.chunks, "MOST_LOGIT_BYTES", rows * 1024)
    problem = draw(case)
    assert operations(planned(indexer, problem.call, indexer)) == ["logits", "selection"] * chunks
    with poisoned_allocations():
        judge(indexer, problem, problem.call(indexer))


def test_chunks_cover_their_rows_within_the_bound(indexer):
    for count in range(1, 700, 7):
        for most in (1, 5, 63, 64, 65, 200):
            parts = [range(count)[part] for part in indexer.lookup.chunks.cut(count, most)]
            assert [row for part in parts for row in part] == list(range(count))
            assert all(0 < len(part) <= len(parts[0]) <= most for part in parts)


@pytest.mark.parametrize("case", [small(((3, 7), (2, 5))), dense((12, 0, 5), as_positions=True)])
def test_few_keys_need_no_logits(indexer, draw, case):
    problem = draw(case)
    assert operations(planned(indexer, problem.call, indexer)) == ["selection"]
    with poisoned_allocations():
        judge(indexer, problem, problem.call(indexer))


def test_it_chooses_as_the_two_steps_do_on_inexact_values(indexer, draw):
    arguments = draw(SelectPaged(LENGTHS, 1, 12, 32)).arguments
    _, cache, weights, lengths, table, k, *_ = arguments.values()
    q, weights = torch.randn_like(arguments["q"], dtype=torch.float32).to(FP8), torch.randn_like(weights)
    schedule = indexer.get_paged_mqa_logits_metadata(lengths, 64, 8)
    logits = indexer.fp8_paged_mqa_logits(q, cache, weights, lengths, table, schedule, 128)
    expected = indexer.top_k_page_table_transform(logits, table, lengths[:, 0], k, page_size=64)
    indices = indexer.select_paged_keys(q, cache, weights[:, None], lengths, table, k)
    assert torch.equal(indices[:, 0], expected)


def test_an_infinite_dot_product_ranks_first(indexer, device):
    with torch.device(device):
        q, keys = torch.ones(1, 2, 128, dtype=torch.bfloat16), torch.ones(9, 128, dtype=torch.bfloat16)
        keys[5, 0] = torch.inf
        starts, ends = torch.tensor([[0], [9]], dtype=torch.int32)
        assert indexer.select_keys(q, keys, torch.ones(1, 2), starts, ends, 1).item() == 5


def test_inputs_that_need_gradients_give_plain_indices(indexer, draw):
    problem = draw(dense((20, 9), as_positions=True))
    for name in ("q", "kv_cache", "weights"):
        problem.arguments[name].requires_grad_()
    judge(indexer, problem, problem.call(indexer))


@pytest.mark.parametrize(
    ("case", "change", "error", "message"),
    [
        (small(((2, 9),)), {"k": -1}, ValueError, "k .* got -1"),
        (small(((2, 9),)), {"k": 2.0}, TypeError, "k .* got 2.0"),
        (small(((2, 9),)), {"max_seqlen_k": -3}, ValueError, "max_seqlen_k .* got -3"),
        (small(((2, 9),)), {"kv": None}, TypeError, "kv .* got NoneType"),
        (small_paged((9,)), {"max_context_len": "9"}, TypeError, "max_context_len .* got '9'"),
        (small_paged((9,)), {"slot_page_size": 4}, ValueError, "slot_page_size .* got 4"),
        (small_paged((9,), slot_page_size=4), {"slot_page_size": 0}, ValueError, "slot_page_size .* got 0"),
        (small_paged((9,), slot_page_size=4), {"as_positions": True}, ValueError, r"slot_table .* got shape \[1, 3\]"),
    ],
)
def test_a_bad_option_is_refused(indexer, draw, case, change, error, message):
    with pytest.raises(error, match=message):
        draw(case).call(indexer, **change)
