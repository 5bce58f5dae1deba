"""`dropin bench`'s whole models: the judging, and each kind of case at a tiny size."""

import re

import pytest
import torch

from dropin import contest
from dropin.contest import Contest, Entrant
from dropin.suites.models import language, sparse_attention, video

NO_SETTING = re.compile("^$")
DECODER = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
LLAMA = language.LLAMA_1B | DECODER | {"num_attention_heads": 2, "num_key_value_heads": 1}
DEEPSEEK = (
    language.DEEPSEEK_4_LAYERS | DECODER | {"num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 32}
)
DSA = DEEPSEEK | {"model_type": "deepseek_v32", "index_n_heads": 8, "index_topk": 4}
WAN = video.WAN_1_3B | {"num_attention_heads": 1, "ffn_dim": 32, "num_layers": 1, "text_dim": 32}


def steady(seconds, output=1.0, work=lambda: None):
    def time_step():
        work()
        return seconds

    return Entrant(time_step, lambda: torch.full((4,), output))


def refuse():
    raise RuntimeError("no kernel for these heads")


@pytest.fixture
def launch(load_kernel, device):
    return lambda: load_kernel("nvfp4").block_scale_interleave(torch.zeros(1, 4, dtype=torch.uint8, device=device))


def test_the_ratio_is_to_the_fastest_setting_that_works(launch):
    stock = {"slow": steady(5e-3), "fast": steady(3e-3), "broken": steady(1e-3, work=refuse), "unwanted": steady(1e-3)}
    record = contest.hold(Contest("nvfp4", steady(2e-3, work=launch), stock), re.compile("unwanted"))
    assert list(record["peers"]) == ["slow", "fast"] and list(record["failed_peers"]) == ["broken"]
    assert "2.00 ms a step" in contest.describe("case", record) and record["speedup"] == pytest.approx(1.5)


@pytest.mark.parametrize("output", [1.1, torch.nan])
def test_another_output_earns_no_ratio(launch, output):
    record = contest.hold(Contest("nvfp4", steady(1, output, launch), {"stock": steady(2)}), NO_SETTING)
    assert "speedup" not in record and "WRONG relative L2 distance" in contest.describe("case", record)


@pytest.mark.parametrize(("output", "is_right"), [(0.9, True), (1.2, False), (torch.nan, False)])
def test_float32_judges_where_rounding_parts_the_outputs(launch, output, is_right):
    entrants = steady(1, output, launch), {"stock": steady(2, 1.1)}
    record = contest.hold(Contest("nvfp4", *entrants, exact_output=lambda: torch.ones(4)), NO_SETTING)
    assert ("speedup" in record, "wrong" in record) == (is_right, not is_right)


def test_a_busy_spell_does_not_count(launch):
    def busy_but_for(turn, seconds):
        times = iter([9.0] * (contest._WARM_RUNS + turn) + [seconds] + [9.0] * contest._ROUNDS)
        return Entrant(lambda: (launch(), next(times))[1], lambda: torch.ones(4))

    stock = {"late": busy_but_for(1, 3.0), "steady": steady(4.0)}
    assert contest.hold(Contest("nvfp4", busy_but_for(4, 2.0), stock), NO_SETTING)["speedup"] == 1.5


def test_a_model_that_fell_back_earns_no_ratio(load_kernel):
    load_kernel("nvfp4")
    record = contest.hold(Contest("nvfp4", steady(1), {"stock": steady(2)}), NO_SETTING)
    assert "speedup" not in record and record["wrong"] == "nvfp4 never ran"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (language.patched, ("lean-attention", LLAMA, 40)),
        (language.patched, ("flash-mla", DEEPSEEK, 40)),
        (language.quantised, (LLAMA, 8)),
        (sparse_attention.continued, (DSA, 4, 1)),
        (video.sparse, (WAN, (4, 8, 16), 0.5)),
    ],
    ids=["lean", "mla", "nvfp4", "dsa", "wan"],
)
def test_a_tiny_model_runs_on_our_kernel_and_agrees_with_stock(make, arguments, device, monkeypatch):
    framework, oldest = ("diffusers", "0.43") if make is video.sparse else ("transformers", "5.27.1")
    pytest.importorskip(framework, minversion=oldest)
    monkeypatch.setattr(language, "TIMED_TOKENS", 2)
    monkeypatch.setattr(contest, "_WARM_RUNS", 1)
    monkeypatch.setattr(contest, "_ROUNDS", 1)
    torch.manual_seed(0)
    record = contest.hold(make(*arguments, device), NO_SETTING)
    assert "wrong" not in record and "SDPA" in record["peers"] and record["speedup"] > 0, record
