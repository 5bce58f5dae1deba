"""What the logits promise beyond parity on the shared cases."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from dropin import bench
from dropin.paths import taking
from dropin.problem import judge, poisoned_allocations
from dropin.suites.indexer import logits_benchmarks
from dropin.suites.indexer.logits import FP8, Decode, Prefill

from ..harness.layouts import spaced, stretched

FLAT, PAGED = Prefill(3, 70, heads=32, ranges="random"), Decode((70, 9), tokens=2, heads=32)


def with_arguments(problem, **arguments):
    return replace(problem, arguments=problem.arguments | arguments)


def test_a_logit_worked_by_hand(indexer, device, path):
    q, keys = torch.zeros(1, 2, 128, device=device), torch.zeros(2, 128, device=device)
    q[0, :, 0], keys[:, 0] = torch.tensor([2.0, -3.0]), torch.tensor([4.0, -0.5])
    scales, weights = torch.tensor([0.25, 10.0], device=device), torch.tensor([[5.0, -7.0]], device=device)
    start = torch.zeros(1, dtype=torch.int32, device=device)
    with taking(path):
        logits = indexer.fp8_mqa_logits(q.to(FP8), (keys.to(FP8), scales), weights, start, start + 2)
    assert logits.tolist() == [[0.25 * 5 * 8, 10 * -7 * 1.5]]


@pytest.mark.parametrize("case", [FLAT, replace(FLAT, max_seqlen_k=30), PAGED], ids=["flat", "shifted", "paged"])
def test_uncleaned_logits_leave_other_columns_and_the_padding_alone(indexer, draw, path, case):
    problem = draw(replace(case, cleans=False))
    with taking(path), poisoned_allocations():
        [logits] = problem.call(indexer)
    written = problem.call(indexer.reference)[0].isfinite()
    judge(indexer, problem, [logits.masked_fill(~written, -torch.inf)])
    assert logits.stride() == (256, 1)
    assert logits.as_strided((len(logits), 256), (256, 1)).isnan().sum() == 256 * len(logits) - written.sum()


@pytest.mark.parametrize("rows", [2, 32])
def test_every_code_has_its_value(indexer, device, path, rows):
    codes, q = torch.zeros(256, 128, dtype=torch.uint8, device=device), torch.ones(rows, 2, 128, device=device)
    codes[torch.arange(256), torch.arange(256) % 128] = torch.arange(256, dtype=torch.uint8, device=device)
    q[:, 1] = -1
    start, kv = torch.zeros(rows, dtype=torch.int32, device=device), (codes.view(FP8), torch.ones(256, device=device))
    with taking(path):
        logits = indexer.fp8_mqa_logits(q.to(FP8), kv, q[:, :, 0].contiguous(), start, start + 256, False)
    expected = kv[0].float().sum(1).expand(rows, -1)
    torch.testing.assert_close(logits, expected, rtol=0, atol=0, equal_nan=True)


def test_nan_stays_in_its_own_row_or_column(indexer, draw, path):
    problem = draw(replace(FLAT, ranges="whole"))
    problem.arguments["q"].view(torch.uint8)[1, 5, 9] = 0x7F
    problem.arguments["kv"][0].view(torch.uint8)[66, 100] = 0xFF
    with taking(path):
        [logits] = problem.call(indexer)
    assert logits[1].isnan().all() and logits[:, 66].isnan().all() and logits.isnan().sum() == 70 + 2


def test_any_schedule_gives_the_same_logits(indexer, draw, path):
    problem = draw(replace(PAGED, tokens=1))
    foreign = torch.full_like(problem.arguments["schedule_meta"][:7], 2**31 - 1)
    with taking(path):
        [expected] = problem.call(indexer)
        for others in ({"schedule_meta": foreign, "indices": foreign[:2, 0]}, {"schedule_meta": None}):
            assert torch.equal(problem.call(indexer, **others)[0], expected)


def test_the_metadata_has_deep_gemms_form(indexer, device):
    count = indexer.get_num_sms()
    for shape in ((3,), (3, 2)):
        metadata = indexer.get_paged_mqa_logits_metadata(torch.ones(shape, dtype=torch.int32, device=device), 64, count)
        assert (metadata.shape, metadata.dtype, metadata.device.type) == ((count + 1, 2), torch.int32, device)
    assert device != "cuda" or count == torch.cuda.get_device_properties().multi_processor_count


def test_sliced_lengths_and_keys_are_followed(indexer, draw, path):
    flat, paged = draw(FLAT), draw(PAGED)
    flat = with_arguments(flat, kv=tuple(spaced(part, [0]) for part in flat.arguments["kv"]))
    paged = with_arguments(paged, context_lens=spaced(paged.arguments["context_lens"], [0, 1]))
    with taking(path):
        for problem in (flat, paged):
            judge(indexer, problem, problem.call(indexer))


@pytest.mark.gpu
def test_keys_past_32_bits(indexer, draw, path):
    problem = draw(FLAT)
    problem = with_arguments(problem, kv=tuple(stretched(part, 0) for part in problem.arguments["kv"]))
    with taking(path):
        judge(indexer, problem, problem.call(indexer))


@pytest.mark.gpu
def test_logits_past_32_bits(indexer, draw, path):
    problem = draw(Prefill(2100, 2**20, heads=1))
    with taking(path):
        judge(indexer, replace(problem, sampled_rows=5), problem.call(indexer))


@pytest.mark.parametrize("missing", ["kv", "kv_cache", "block_table"])
def test_no_keys_at_all(indexer, draw, path, missing):
    problem = draw(replace(FLAT, max_seqlen_k=9) if missing == "kv" else PAGED)
    value = problem.arguments[missing]
    nothing = tuple(x[:0] for x in value) if missing == "kv" else value[:0] if missing == "kv_cache" else value[:, :0]
    problem = with_arguments(problem, **{missing: nothing})
    with taking(path):
        judge(indexer, problem, problem.call(indexer))


@pytest.mark.parametrize("make_workload", [logits_benchmarks.prefill, logits_benchmarks.decode])
def test_the_race_judges_uncleaned_logits(indexer, device, monkeypatch, set_timer, make_workload):
    set_timer(6.0, 3.0)
    schedule = {name: getattr(indexer, name) for name in ("get_num_sms", "get_paged_mqa_logits_metadata")}
    monkeypatch.setattr(bench, "find_spec", lambda _: True)
    monkeypatch.setattr(bench, "import_module", lambda _: SimpleNamespace(**vars(indexer.reference) | schedule))
    torch.manual_seed(0)
    with torch.device(device):
        workload = make_workload(indexer, heads=16, batch=2, queries=2, keys=40)

    record = bench.race(indexer, workload, re.compile("^$"))

    assert (record["failed_peers"], record.get("wrong"), record["speedup"]) == ({}, None, 2.0)
