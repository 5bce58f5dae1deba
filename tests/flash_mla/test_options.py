"""Each of prefill's and decode's options is honoured, refused by name, or unable to change the result."""

import math
from dataclasses import replace

import pytest
import torch

from dropin.paths import watching_launches
from dropin.problem import make_problem
from dropin.suites.flash_mla.cases import Decode, Prefill, Scope
from dropin.suites.flash_mla.dense import Dense
from dropin.suites.flash_mla.varlen import Varlen

from ..test_parity import assert_same_bits

PREFILL = Prefill(1, 2, 512, 8, s_kv=9)
SPARSE = Decode(1, 1, 2, 512, Scope(8, 4, tokens=32), scale=0.1)
PLAIN = replace(SPARSE, head_dim=576, cache_dtype=torch.bfloat16)
DENSE = Dense([5], s_q=2, heads=2, page_size=4, scale=0.1)


@pytest.fixture
def make(mla, device):
    return lambda case: make_problem("options", case, mla, device)


def assert_refused_after_a_good_call(mla, problem, error, message, **spoilt):
    problem.call(mla)
    launches = []
    with watching_launches(launches.append), pytest.raises(error, match=f"^{message}"):
        problem.call(mla, **spoilt)
    assert not launches


@pytest.mark.parametrize("scale", [math.nan, math.inf, -math.inf, 1e39, -3e38])
@pytest.mark.parametrize(("case", "name"), [(PREFILL, "sm_scale"), (SPARSE, "softmax_scale"), (DENSE, "softmax_scale")])
def test_a_scale_that_float32_cannot_hold_is_refused(mla, make, case, name, scale):
    assert_refused_after_a_good_call(mla, make(case), ValueError, f"{name} must be .* got", **{name: scale})


@pytest.mark.parametrize(
    "name", ["causal", "is_fp8_kvcache", "batch_invariant", "enable_batch_invariant", "use_legacy"]
)
@pytest.mark.parametrize("case", [SPARSE, DENSE], ids=["sparse", "dense"])
def test_a_flag_of_many_elements_is_refused(mla, make, case, name):
    message = rf"{name} must be True or False, got a Tensor of shape \[2\]"
    assert_refused_after_a_good_call(mla, make(case), TypeError, message, **{name: torch.ones(2, dtype=torch.bool)})


@pytest.mark.parametrize(
    ("case", "name", "message"),
    [
        (SPARSE, "cache_leftpad", "got cache_leftpad, which needs indices to be None"),
        (SPARSE, "k_rope_cache", "got k_rope_cache, which needs is_fp8_kvcache=False"),
        (replace(PLAIN, extra=Scope(8, 4, tokens=32)), "k_rope_cache", "got k_rope_cache, .* no extra_k_cache"),
        (replace(PLAIN, head_dim=512), "k_rope_cache", "q must have 576 channels when k_rope_cache is given, got 512"),
        (PLAIN, "k_rope_cache", r"k_cache must have shape \[blocks, page_size, 1, 512\]"),
        (replace(PLAIN, rope_apart=True), "k_rope_cache", r"k_rope_cache must have shape \[8, 4, 1, 64\], got"),
    ],
)
def test_padding_and_a_rope_cache_are_refused_where_they_cannot_apply(mla, make, device, case, name, message):
    given = torch.zeros(1, 4, 1, 64, dtype=torch.bfloat16, device=device)
    with pytest.raises(ValueError, match=f"^{message}"):
        make(case).call(mla, **{name: given})


def test_flags_and_scales_may_be_of_other_types(mla, make):
    problem = make(replace(DENSE, scale=2.0))
    others = {"causal": torch.tensor([True]), "is_fp8_kvcache": None, "batch_invariant": 0, "softmax_scale": 2}
    assert_same_bits(problem.call(mla), problem.call(mla, **others))


def test_what_flashmla_ignores_changes_nothing(mla, make):
    sparse, dense = make(SPARSE), make(DENSE)
    unused = {"block_table": torch.empty(0), "cache_seqlens": dense.arguments["cache_seqlens"] * 0}
    assert_same_bits(sparse.call(mla, **unused), sparse.call(mla))
    metadata, _ = mla.get_mla_metadata(dense.arguments["cache_seqlens"], 99, 7, topk=1, is_fp8_kvcache=True)
    assert_same_bits(dense.call(mla, tile_scheduler_metadata=metadata, is_fp8_kvcache=True), dense.call(mla))


@pytest.mark.parametrize(
    ("case", "name", "value"),
    [
        (DENSE, "attn_sink", torch.zeros(2)),
        (DENSE, "topk_length", torch.ones(1, dtype=torch.int32)),
        (DENSE, "extra_topk_length", torch.ones(1, dtype=torch.int32)),
        (SPARSE, "causal", True),
        (SPARSE, "extra_k_cache", torch.zeros(1, 1, 1, 512)),
        (SPARSE, "extra_indices_in_kvcache", torch.zeros(1, 1, 1, dtype=torch.int32)),
        (Varlen([(2, 2)], gradients=False), "dropout_p", 0.1),
    ],
)
def test_neither_kernel_nor_reference_drops_an_option(mla, make, case, name, value):
    for api in (mla, mla.reference):
        with pytest.raises(ValueError, match=f"^(got )?{name}"):
            make(case).call(api, **{name: value})
