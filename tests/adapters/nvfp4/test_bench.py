"""`dropin bench`'s mixture of experts, at a tiny size."""

import re

import pytest
import torch

from dropin import contest
from dropin.suites.models import experts

from .mixtures import KINDS, TINY
from .models import transformers


@pytest.mark.slow
def test_a_tiny_mixture_agrees_with_stock_and_with_float32(device, monkeypatch):
    monkeypatch.setattr(experts, "_TIMED_TOKENS", 1)
    monkeypatch.setattr(contest, "_WARM_RUNS", 1)
    monkeypatch.setattr(contest, "_ROUNDS", 1)
    torch.manual_seed(0)
    case = experts.quantised(experts.QWEN3_30B_A3B | TINY | KINDS["qwen3_moe"], 2, device)
    record = contest.hold(case, re.compile("^$"))
    assert "wrong" not in record and len(record["peers"]) == 2, record
    assert (" GB" in contest.describe("case", record)) == (device == "cuda")
    expected = case.stock["SDPA"].output()
    with torch.no_grad():
        assert 0 < contest._distance(expected, case.exact_output()) < 0.02
    assert torch.equal(case.stock["SDPA"].output(), expected)


@pytest.mark.slow
def test_the_config_has_the_published_size():
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**experts.QWEN3_30B_A3B)
        )
    assert round(model.num_parameters() / 1e9, 1) == 30.5
