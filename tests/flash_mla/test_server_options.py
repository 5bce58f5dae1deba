"""What SGLang's and vLLM's forks of FlashMLA added: `out`, base 2, metadata in tensors, and more keywords."""

import math
from dataclasses import replace

import pytest
import torch

from dropin.paths import taking
from dropin.problem import judge, make_problem
from dropin.suites.flash_mla.cases import Decode, Into, Prefill, Scope
from dropin.suites.flash_mla.dense import Dense

from ..test_parity import assert_same_bits
from .test_options import DENSE, PLAIN, PREFILL, SPARSE, assert_refused_after_a_good_call

TOKENS = replace(PREFILL, s_q=3)
REORDERED = replace(DENSE, heads=4, kv_heads=2)


@pytest.fixture
def make(mla, device):
    return lambda case: make_problem("server", case, mla, device)


@pytest.mark.parametrize(
    ("case", "copies"),
    [
        (Into(TOKENS), 0),
        (Into(TOKENS, spare_heads=6), 0),
        (Into(Prefill(2, 2, 576, 400, s_kv=9), spare_heads=1), 0),
        (Into(TOKENS, "strided"), 1),
        (Into(SPARSE), 0),
        (Into(SPARSE, "unaligned"), 1),
        (Into(DENSE), 0),
        (Into(DENSE, spare_heads=1), 1),
        (Into(REORDERED, "strided"), 3),  # of q, out and lse, as without `out`
    ],
)
def test_out_is_filled_and_returned_and_nothing_around_it_changes(mla, make, path, case, copies):
    problem = make(case)
    out = problem.arguments["out"]
    with taking(path):
        results = problem.call(mla)
        assert results[0] is out
        assert_same_bits(results, problem.call(mla, out=None))
        with mla._runtime.rehearsal.rehearsing() as plans:
            problem.call(mla)
    assert len(plans[0].steps) - len(plans[0].launches) == copies
    assert (~out.new_empty(0).set_(out.untyped_storage()).isnan()).sum() == out.numel()


@pytest.mark.slow
@pytest.mark.parametrize("case", [Into(TOKENS, spare_heads=6), Into(SPARSE), Into(DENSE)])
def test_a_compiled_call_fills_out(mla, make, compile_whole, case):
    problem = make(case)
    _, *statistics = problem.call_function(compile_whole(getattr(mla, problem.function)))
    judge(mla, problem, [problem.arguments["out"], *statistics])


@pytest.mark.parametrize("case", [PREFILL, SPARSE, DENSE], ids=["prefill", "sparse", "dense"])
def test_a_wrong_out_is_refused(mla, make, case):
    problem = make(Into(case))
    out = problem.arguments["out"]
    assert_refused_after_a_good_call(mla, problem, TypeError, "out must be torch.bfloat16, got", out=out.float())
    assert_refused_after_a_good_call(mla, problem, ValueError, "out must have shape", out=out[..., :64])
    assert_refused_after_a_good_call(
        mla, problem, ValueError, "out must not repeat", out=out[..., :1, :].expand_as(out)
    )


def test_out_is_refused_where_a_gradient_would_be_lost(mla, make):
    problem = make(Into(PREFILL))
    q = problem.arguments["q"].clone().requires_grad_()
    assert_refused_after_a_good_call(mla, problem, ValueError, "got out, which needs q not to require a gradient", q=q)


@pytest.mark.parametrize("topk", [2, 400], ids=["whole", "split"])
def test_statistics_in_base_2_on_a_case_worked_by_hand(mla, device, path, topk):
    """Both keys score ln 8: the largest is 3 in base 2, and their sum 4."""
    with torch.device(device):
        q, kv = torch.zeros(2, 1, 512, dtype=torch.bfloat16), torch.ones(1, 1, 512, dtype=torch.bfloat16)
        indices = torch.full((2, 1, topk), -1, dtype=torch.int32)
    q[:, :, 0], indices[0, 0, 0], indices[0, 0, -1] = 1, 0, 0
    for api in (mla, mla.reference):
        with taking(path):
            out, top, lse = api.flash_mla_sparse_fwd(q, kv, indices, math.log(8), use_legacy=True, return_log2_lse=True)
            alone, *statistics = api.flash_mla_sparse_fwd(q, kv, indices, math.log(8), return_log2_lse=False)
        assert top.flatten().tolist() == pytest.approx([3, -math.inf])
        assert lse.flatten().tolist() == pytest.approx([4, math.inf])
        assert statistics == [None, None] and torch.equal(alone, out)


def test_the_gradient_of_lse_in_base_2_is_the_only_key_over_ln_2(mla, make, path):
    problem = make(Prefill(1, 2, 512, 1, s_kv=9, invalid=False, scale=3.0, in_base_2=True))
    q, kv, indices = (problem.arguments[name] for name in ("q", "kv", "indices"))
    q.requires_grad_()
    with taking(path):
        problem.call(mla)[2].sum().backward()
    expected = kv[indices.item()].float() * 3 / math.log(2)
    torch.testing.assert_close(q.grad[0].float(), expected.expand(2, -1), rtol=2**-7, atol=0)


@pytest.mark.parametrize("case", [SPARSE, DENSE], ids=["sparse", "dense"])
def test_metadata_may_be_tensors_bare_or_wrapped(mla, make, device, case):
    problem = make(case)
    schedule, splits = mla.get_mla_decoding_metadata(torch.ones(1, dtype=torch.int32, device=device), 2, 1)
    assert [(x.shape, x.dtype, x.device.type) for x in (schedule, splits)] == [
        ((1, 8), torch.int32, device),
        ((2,), torch.int32, device),
    ]
    wrapped = mla.FlashMLASchedMeta(tile_scheduler_metadata=schedule, num_splits=splits)
    expected = problem.call(mla)

    assert_same_bits(problem.call(mla, tile_scheduler_metadata=schedule, num_splits=splits), expected)
    assert_same_bits(problem.call(mla, tile_scheduler_metadata=wrapped), expected)

    assert wrapped.tile_scheduler_metadata is schedule and wrapped.num_splits is splits
    with pytest.raises(TypeError, match=r"^num_splits must be a tensor, got NoneType"):
        problem.call(mla, tile_scheduler_metadata=schedule)


@pytest.mark.parametrize("case", [Decode(1, 1, 2, 512, Scope(576, tokens=64)), Dense([450], heads=2)])
def test_enable_batch_invariant_splits_no_short_request_and_is_remembered(mla, make, path, case):
    def launches(**options):
        with taking(path), mla._runtime.rehearsal.rehearsing() as plans:
            problem.call(mla, **options)
        return len(plans[0].launches)

    problem = make(case)
    assert launches(enable_batch_invariant=True) == 1 < launches(tile_scheduler_metadata=mla.FlashMLASchedMeta())
    with pytest.raises(
        ValueError, match="first used with enable_batch_invariant=True, got enable_batch_invariant=False"
    ):
        problem.call(mla)


@pytest.mark.parametrize("case", [SPARSE, PLAIN, DENSE], ids=["fp8", "bf16", "dense"])
def test_sglangs_defaults_change_nothing(mla, make, case):
    problem = make(case)
    defaults = {"is_fp8_kvcache": None, "use_legacy": True, "kv_format": None, "descale_q": None, "descale_k": None}
    assert_same_bits(problem.call(mla, **defaults), problem.call(mla))


@pytest.mark.parametrize(
    ("case", "options", "message", "is_unsupported"),
    [
        (SPARSE, {"kv_format": "V5"}, "kv_format must be one of .* got 'V5'", True),
        (SPARSE, {"descale_k": torch.ones(1)}, "got descale_q or descale_k, which need indices to be None", True),
        (SPARSE, {"kv_format": "V32"}, "kv_format V32 holds keys of 576 channels, got 512", False),
        (PLAIN, {"kv_format": "V32"}, "got kv_format, which needs a quantised k_cache", False),
        (DENSE, {"kv_format": "V32"}, "got kv_format, which needs indices", False),
    ],
)
def test_what_a_fork_may_take_is_told_from_a_bad_argument(mla, make, case, options, message, is_unsupported):
    with pytest.raises(ValueError, match=f"^{message}") as error:
        make(case).call(mla, **options)
    assert isinstance(error.value, NotImplementedError) == is_unsupported


@pytest.mark.parametrize("name", ["prefill", "decode", "permute_q_b_proj", "permute_wv_proj"])
def test_the_fused_kernel_exists_only_in_name(mla, name):
    with pytest.raises(NotImplementedError, match=f"fused_norm_rope_attn_rope_cast.{name}$"):
        getattr(mla.fused_norm_rope_attn_rope_cast, name)(None, use_legacy=True)
