"""What decode's bits may depend on. With `batch_invariant`, not on a request's neighbours."""

from functools import partial
from importlib import import_module

import pytest
import torch

from dropin.parity import bits
from dropin.paths import taking, watching_launches
from dropin.problem import judge, make_problem, poisoned_allocations
from dropin.suites.flash_mla.cases import Decode, Scope
from dropin.suites.flash_mla.dense import Dense, DenseFp8

from .cases import GPU_PARITY

gpu = partial(pytest.param, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    "case",
    [
        Dense([450, 130], heads=2),
        Decode(2, 1, 2, 576, Scope(576), invalid=False),
        gpu(Dense([0, 1, 20000, *range(50, 5000, 33)], 2, 128)),
        gpu(Dense([20000, *range(50, 3000, 133)], 3, 6, 2, page_size=16)),
        gpu(Decode(75, 2, 128, 576, Scope(2048, lengths="ragged"))),
        gpu(Decode(40, 1, 64, 512, Scope(128), Scope(1024, 2), cache_dtype=torch.bfloat16)),
        gpu(Decode(40, 2, 24, 576, Scope(1500))),
        gpu(DenseFp8(Dense([0, 1, 70000, *range(50, 5000, 133)], 2))),
    ],
    ids=["dense", "sparse", "dense-many", "dense-kv-heads", "sparse-many", "sparse-bf16-extra", "sparse-even", "fp8"],
)
@pytest.mark.slow
def test_neighbours_change_no_bit(mla, device, path, case):
    problem = make_problem("invariance", case, mla, device)
    batch = len(problem.arguments["q"])

    def decode(requests, batch_invariant):
        chosen = {name: x[requests] for name, x in problem.tensors().items() if name in problem.row_arguments}
        metadata = mla.get_mla_metadata()[0]
        with taking(path):
            return problem.call(mla, **chosen, tile_scheduler_metadata=metadata, batch_invariant=batch_invariant)

    whole = decode(torch.arange(batch), True)
    shuffled = torch.randperm(batch)
    for requests in (shuffled[:1], shuffled[1:]) + ((shuffled[:7], shuffled) if device == "cuda" else ()):
        for part, expected in zip(decode(requests, True), whole, strict=True):
            assert torch.equal(bits(part), bits(expected[requests]))
    # The default sums in another order here, so the option is what holds the bits.
    parts = shuffled[:16], shuffled[:4]
    assert not all(all(map(torch.equal, decode(part, False), (x[part] for x in whole))) for part in parts)


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [lambda case: case, DenseFp8], ids=["bf16", "fp8"])
def test_width_of_the_table_changes_no_bit(mla, path, wrap):
    """It decides how many pieces there is room for, and so in how many rounds the batch goes."""
    lengths = [0, 640, 641, 300, *range(700, 4000, 37)]
    problem = make_problem("width", wrap(Dense(lengths, 2, 40, batch_invariant=True)), mla, "cuda")
    table, short = problem.arguments["block_table"], problem.arguments["cache_seqlens"] <= 640
    with taking(path), poisoned_allocations():
        tight = problem.call(mla)
        wide = problem.call(mla, block_table=torch.nn.functional.pad(table, (0, 2000)))
        narrow = problem.call(mla, block_table=table[:, :10])
    judge(mla, problem, wide)
    for expected, from_wide, from_narrow in zip(tight, wide, narrow, strict=True):
        assert torch.equal(bits(from_wide), bits(expected))
        assert torch.equal(bits(from_narrow[short]), bits(expected[short]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        Dense([0, 9000, *[700, 3, 1300] * 400], heads=2),
        DenseFp8(Dense([0, 9000, *[700, 3, 1300] * 400], heads=2)),
        DenseFp8(Dense([0, 9000, *range(100, 3000, 99)], heads=40)),
        Decode(40, 2, 24, 576, Scope(1500)),
        Decode(40, 1, 64, 512, Scope(128), Scope(1024, 2, lengths="ragged")),
    ],
    ids=["dense", "fp8", "fp8-widened", "sparse", "sparse-extra"],
)
def test_rounds_change_no_bit(mla, path, monkeypatch, fresh_plans, case):
    problem = make_problem("rounds", case, mla, "cuda")

    def decode():
        fresh_plans()
        launches = []
        with taking(path), poisoned_allocations(), watching_launches(launches.append):
            return problem.call(mla, tile_scheduler_metadata=mla.get_mla_metadata()[0], batch_invariant=True), launches

    expected, few = decode()
    monkeypatch.setattr(
        import_module(f"{mla.__name__}.latent.persistent.pieces"), "SCRATCH_PER_MULTIPROCESSOR", 1 << 15
    )
    results, many = decode()
    assert path == "portable" or len(many) > len(few) + 2
    for result, wanted in zip(results, expected, strict=True):
        assert torch.equal(bits(result), bits(wanted))


@pytest.mark.gpu
def test_dense_decode_repeats_bitwise_from_a_cold_cache(mla, path):
    """Many programs start on a request's last block, so their keys come just in time and a race would show."""
    problem = make_problem("dense-h3-kv3-q2", GPU_PARITY["dense-h3-kv3-q2"], mla, "cuda")
    flushed = torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
    with taking(path):
        expected = problem.call(mla)[0]
        differences = torch.zeros((), device="cuda")
        for repeat in range(2000):
            if repeat % 2:
                flushed.zero_()
            differences += (problem.call(mla)[0] != expected).any()
    assert differences == 0
