"""The Hopper path's launch choices, which are pure functions and need no GPU."""

import random
from importlib import import_module

import pytest
import torch


@pytest.fixture
def divide(mla):
    return import_module(f"{mla.__name__}.latent.persistent.schedule").divide


def test_shares_cover_every_block_on_the_workers_there_are(divide):
    draw = random.Random(0)
    for _ in range(3000):
        queries, blocks, workers = int(2 ** draw.uniform(0, 12)), draw.randrange(300), draw.randint(1, 132)
        plan = divide(queries, blocks, False, workers)
        assert 1 <= plan.workers <= workers
        if plan.splits:
            cells = queries * (blocks + plan.overhead)
            assert (plan.workers - 1) * plan.share < cells <= plan.workers * plan.share


def test_scratch_for_pieces_is_bounded(mla):
    room_for = import_module(f"{mla.__name__}.latent.persistent.pieces").room_for
    device = mla._runtime.Device("cuda", "sm_90", 132, 232448)
    assert room_for(1 << 18, 24, device) == 132 * 8
    assert room_for(1 << 28, 24, device) == 48, "a round must be able to finish the query that it starts last"
    assert room_for(2048, 2, device) == 65535, "the merge's grid has no more room"


def test_no_batch_leaves_a_wave_nearly_empty(divide):
    blocks, workers = 32, 66
    for queries in range(1, 1025):
        plan = divide(queries, blocks, False, workers)
        busiest = plan.share if plan.splits else -(-queries // plan.workers) * blocks
        assert busiest <= queries * (blocks + 1) / workers + 7, queries


@pytest.mark.parametrize(
    ("pages", "page_size", "taken"),
    [(1 << 20, 64, True), (1 << 21, 64, False), (1, 1 << 24, True), (1, 1 << 26, False)],
)
def test_caches_beyond_32_bit_offsets_are_left_to_the_portable_path(mla, pages, page_size, taken):
    q = torch.empty(1, 1, 64, 512, dtype=torch.bfloat16, device="meta")
    cache = torch.empty(pages, page_size, 1, 584, dtype=torch.uint8, device="meta")
    q, cache = mla._runtime.Plan().describe((q, cache), growing=())
    reason = import_module(f"{mla.__name__}.latent.persistent.reach").unreachable(q, [("k_cache", cache)])
    assert reason is None if taken else reason.startswith("k_cache")
