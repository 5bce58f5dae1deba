"""What callers rely on beside the numbers: signatures, metadata, conventions and errors."""

import inspect
import math
import runpy

import pytest
import torch

from dropin.parity import bits
from dropin.paths import recording_paths, taking
from dropin.problem import Problem, judge, make_problem
from dropin.project import ROOT
from dropin.suites.flash_mla.caches import Append, Dequantize, Quantize
from dropin.suites.flash_mla.cases import Decode, Prefill, Scope
from dropin.suites.flash_mla.dense import Dense
from dropin.suites.flash_mla.varlen import Varlen

PREFILL = Prefill(2, 64, 576, 64, lengths="ragged")
DECODE = Decode(2, 3, 64, 576, Scope(64, lengths="ragged"), Scope(32, 2, lengths="ragged"))
PLAIN = Decode(1, 1, 2, 576, Scope(8, tokens=64), Scope(8, tokens=64), cache_dtype=torch.bfloat16)
DENSE = Dense([70, 5], s_q=2, heads=4, kv_heads=2, scale=0.1)
VARLEN = Varlen([(3, 5), (2, 2)], heads=2, scale=0.1, gradients=False)
KV_PACKED = Varlen([(3, 5)], packing="kvpacked", gradients=False)
QKV_PACKED = Varlen([(3, 3)], packing="qkvpacked", gradients=False)


class Allocate:
    def build(self, kernel):
        return Problem("allocate_k_cache", {"num_blocks": 1, "page_block_size": 4, "head_dim": 576}, {})


@pytest.fixture
def make(mla, device):
    return lambda case: make_problem("api", case, mla, device)


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return ", ".join(p.name if p.default is p.empty else f"{p.name}={p.default}" for p in listed)


def test_signatures_are_flashmlas(mla):
    prefill = "q, kv, indices, sm_scale, d_v=512, attn_sink=None, topk_length=None"
    prefill += ", out=None, use_legacy=False, return_log2_lse=None"
    decode = (
        "q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits=None, "
        "softmax_scale=None, causal=False, is_fp8_kvcache=None, indices=None, attn_sink=None, extra_k_cache=None, "
        "extra_indices_in_kvcache=None, topk_length=None, extra_topk_length=None, batch_invariant=False, "
        "cache_leftpad=None, k_rope_cache=None, out=None, enable_batch_invariant=False, use_legacy=False, "
        "kv_format=None, descale_q=None, descale_k=None"
    )
    lengths = "cu_seqlens_qo, cu_seqlens_kv, max_seqlen_qo, max_seqlen_kv"
    options = "dropout_p=0.0, softmax_scale=None, causal=False, deterministic=False, is_varlen=True"
    assert parameters(mla.flash_attn_varlen_kvpacked_func) == f"q, kv, {lengths}, head_dim_qk, {options}"
    assert parameters(mla.flash_attn_varlen_qkvpacked_func) == f"qkv, cu_seqlens, max_seqlen, head_dim_qk, {options}"
    for api, more in ((mla, ""), (mla.reference, ", precision=torch.float64")):
        assert parameters(api.flash_mla_sparse_fwd) == prefill + more
        assert parameters(api.flash_mla_with_kvcache) == decode + more
        assert parameters(api.flash_attn_varlen_func) == f"q, k, v, {lengths}, {options}{more}"


def test_conventions_on_a_case_worked_by_hand(mla, device, path):
    """Scores ln 3, 0 and 0 (a repeat) give weights 3/5, 1/5, 1/5; a sink of ln 5 halves the output."""
    with torch.device(device):
        q, kv = torch.zeros(2, 64, 576, dtype=torch.bfloat16), torch.zeros(2, 1, 576, dtype=torch.bfloat16)
        q[:, :, 575], kv[0, 0, 575], kv[0, 0, 0], kv[1, 0, 0] = 1, 1, 5, 10
        indices = torch.tensor([[[1, -1, 0, 1]], [[-1, 2, -1, -1]]], dtype=torch.int32)
        sink = torch.tensor([-math.inf, math.log(5), math.inf] + [0.0] * 61)
    for api in (mla, mla.reference):
        with taking(path):
            results = api.flash_mla_sparse_fwd(q, kv, indices, math.log(3), attn_sink=sink)
        assert isinstance(results, list)
        out, max_logits, lse = results
        assert out[0, :3, 0].tolist() == pytest.approx([7, 3.5, 0], rel=2**-7)
        assert max_logits[0].tolist() == pytest.approx([math.log(3)] * 64)
        assert lse[0].tolist() == pytest.approx([math.log(5)] * 64)
        assert not out[1].any() and (max_logits[1] == -math.inf).all() and (lse[1] == math.inf).all()


def test_causal_masks_and_head_groups_on_a_case_worked_by_hand(mla, device, path):
    """Three queries meet two keys, whose values are 2 and 4 for one KV head and ten times that for the other."""
    with torch.device(device):
        q, cache = torch.zeros(1, 3, 4, 576, dtype=torch.bfloat16), torch.zeros(2, 1, 2, 576, dtype=torch.bfloat16)
        cache[:, 0, :, 0] = torch.tensor([[4, 40], [2, 20]])
        table, lengths, q_offsets, offsets = (torch.tensor(x).int() for x in ([[1, 0]], [2], [0, 3], [0, 2]))
        keys = cache[:, 0, :, :128].flip(0)
    for api in (mla, mla.reference):
        with taking(path):
            dense = api.flash_mla_with_kvcache(q, cache, table, lengths, 512, *mla.get_mla_metadata(), causal=True)
            varlen = api.flash_attn_varlen_func(q[0, ..., :128], keys, keys, q_offsets, offsets, 3, 2, causal=True)
        for out, lse, keyless in ((dense[0][0], dense[1][0].T, math.inf), (*varlen, -math.inf)):
            assert out[..., 0].tolist() == [[0, 0, 0, 0], [2, 2, 20, 20], [3, 3, 30, 30]]
            assert lse[:, 0].tolist() == pytest.approx([keyless, 0, math.log(2)])


def test_dense_lengths_are_clamped_and_pages_outside_the_cache_are_zeros(mla, make, path):
    problem = make(Dense([64, 64, 64], unused_pages=0))
    problem.arguments["cache_seqlens"].copy_(torch.tensor([-5, 2**31 - 1, 100]))
    problem.arguments["block_table"][:, 1] = torch.tensor([0, 3, -1])
    with taking(path):
        judge(mla, problem, problem.call(mla, is_fp8_kvcache=True))


def test_varlen_takes_any_gradient(mla, make, path):
    problem = make(VARLEN)
    v = problem.arguments["v"].requires_grad_()
    with taking(path):
        out, lse = problem.call(mla, deterministic=True)
        (out.sum() + lse.sum()).backward()
    assert lse.stride() == (1, len(out))
    # Each of the five queries' two heads spreads a gradient of 1 over the values, on which `lse` does not depend.
    assert v.grad.float().sum((0, 1)).tolist() == pytest.approx([10] * 128, rel=2**-7)


def test_metadata_remembers_its_first_use(mla, make):
    metadata, num_splits = mla.get_mla_metadata(1, "ignored", also=True)
    assert (metadata, num_splits) == (mla.FlashMLASchedMeta(False, None, None, None), None)

    make(DECODE).call(mla, tile_scheduler_metadata=metadata)

    assert metadata.have_initialized
    assert vars(metadata.config) == {
        "b": 2, "s_q": 3, "h_q": 64, "page_block_size": 64, "h_k": 1, "causal": False, "is_fp8_kvcache": True,
        "topk": 64, "extra_page_block_size": 2, "extra_topk": 32, "enable_batch_invariant": False,
    }  # fmt: skip
    assert metadata.tile_scheduler_metadata.dtype == metadata.num_splits.dtype == torch.int32
    with pytest.raises(ValueError, match="first used with b=2, got b=1"):
        make(Decode(1, 3, 64, 576, Scope(64))).call(mla, tile_scheduler_metadata=metadata)


@pytest.mark.parametrize(
    ("case", "lengths"), [(DECODE, "topk_length"), (DENSE, "cache_seqlens")], ids=["sparse", "dense"]
)
def test_metadata_may_be_reused_with_other_lengths(mla, make, path, case, lengths):
    problem = make(case)
    with taking(path):
        problem.call(mla)
        problem.arguments[lengths] //= 2
        judge(mla, problem, problem.call(mla))


@pytest.mark.slow
def test_compiled_decode_follows_the_batch_and_reuses_metadata(mla, make, compile_whole):
    compiled = compile_whole(mla.flash_mla_with_kvcache)
    for batch in (2, 3):
        problem = make(Decode(batch, 1, 64, 576, Scope(64)))
        for _ in range(2):
            judge(mla, problem, compiled(**problem.arguments))
        assert problem.arguments["tile_scheduler_metadata"].config.b == batch


@pytest.mark.parametrize(
    "cases",
    [
        [Dense([9] * batch, 2, 4, 2) for batch in (2, 3)],
        [Varlen([(batch, batch)] * batch, packing="qkvpacked") for batch in (2, 3)],
    ],
    ids=["dense", "varlen"],
)
@pytest.mark.slow
def test_compiles_with_dynamic_sizes(mla, make, compile_whole, cases):
    problems = [make(case) for case in cases]
    compiled = compile_whole(getattr(mla, problems[0].function), dynamic=True)
    for problem in problems:
        judge(mla, problem, problem.call_function(compiled))


@pytest.mark.parametrize(
    ("case", "shapes"),
    [
        (Prefill(0, 64, 576, 64), [(0, 64, 512), (0, 64), (0, 64)]),
        (Prefill(2, 0, 512, 64), [(2, 0, 512), (2, 0), (2, 0)]),
        (Decode(0, 2, 64, 576, Scope(64, lengths="zero")), [(0, 2, 64, 512), (0, 64, 2)]),
        (Decode(2, 0, 64, 512, Scope(64)), [(2, 0, 64, 512), (2, 64, 0)]),
        (Decode(2, 1, 0, 512, Scope(64)), [(2, 1, 0, 512), (2, 0, 1)]),
        (Dense([], 2, 4, 2), [(0, 2, 4, 512), (0, 4, 2)]),
        (Dense([5], 0), [(1, 0, 16, 512), (1, 16, 0)]),
        (Dense([5], 2, 0, 2), [(1, 2, 0, 512), (1, 0, 2)]),
        (Varlen([(0, 5)]), [(0, 1, 128), (0, 1), (0, 1, 128), (5, 1, 128), (5, 1, 128)]),
        (Varlen([], gradients=False), [(0, 1, 128), (0, 1)]),
    ],
)
def test_empty_queries_launch_nothing(mla, make, path, case, shapes):
    with taking(path) as taken:
        assert [result.shape for result in make(case).call(mla)] == shapes
    assert not taken


@pytest.mark.parametrize("case", [PREFILL, DECODE, DENSE, VARLEN], ids=["prefill", "decode", "dense", "varlen"])
def test_unknown_backend_is_refused(mla, make, monkeypatch, case):
    monkeypatch.setenv("DROPIN_BACKEND", "cuda")
    with pytest.raises(ValueError, match=r"DROPIN_BACKEND .* got 'cuda'"):
        make(case).call(mla)


def every_other(tensor):
    return tensor.repeat_interleave(2, dim=-1)[..., ::2]


def elsewhere(tensor):
    return tensor.to("meta")


@pytest.mark.parametrize(
    ("case", "name", "spoil", "error", "message"),
    [
        (PREFILL, "q", lambda q: q.float(), TypeError, "q must be .* got torch.float32"),
        (PREFILL, "q", lambda q: q.tolist(), TypeError, "q must be a tensor, got list"),
        (PREFILL, "q", lambda q: q[0], ValueError, r"q must have shape .* got \[64, 576\]"),
        (PREFILL, "q", lambda q: q[..., :128], ValueError, "q's last dimension .* got 128"),
        (PREFILL, "q", every_other, ValueError, r"q must be contiguous .* got strides .*2\)"),
        (PREFILL, "kv", lambda kv: kv.half(), TypeError, "kv must be torch.bfloat16, got torch.float16"),
        (PREFILL, "kv", lambda kv: kv[..., :512], ValueError, r"kv must have shape \[s_kv, 1, 576\], got"),
        (PREFILL, "kv", lambda kv: kv.expand(-1, 2, -1), ValueError, r"kv must have shape .* got \[1000, 2, 576\]"),
        (PREFILL, "kv", elsewhere, ValueError, "kv must be on .* got meta"),
        (PREFILL, "indices", lambda i: i.long(), TypeError, "indices must be torch.int32, got torch.int64"),
        (PREFILL, "indices", lambda i: i[:1], ValueError, r"indices must have shape \[2, 1, topk\], got \[1, 1, 64\]"),
        (PREFILL, "indices", every_other, ValueError, "indices must be contiguous"),
        (PREFILL, "sm_scale", lambda _: None, TypeError, "sm_scale must be a real number, got None"),
        (PREFILL, "d_v", lambda _: 576, ValueError, "d_v must be 512, got 576"),
        (PREFILL, "d_v", lambda _: torch.full((2,), 512), ValueError, "d_v must be 512, got tensor"),
        (PREFILL, "attn_sink", lambda s: s.bfloat16(), TypeError, "attn_sink must be torch.float32"),
        (PREFILL, "attn_sink", lambda s: s[1:], ValueError, r"attn_sink must have shape \[64\], got \[63\]"),
        (PREFILL, "topk_length", lambda n: n[1:], ValueError, r"topk_length must have shape \[2\], got \[1\]"),
        (PREFILL, "topk_length", every_other, ValueError, "topk_length must be contiguous"),
        (DECODE, "q", lambda q: q.half(), TypeError, "q must be torch.bfloat16, got torch.float16"),
        (DECODE, "q", lambda q: q[..., :512], ValueError, r"k_cache must have shape .*584\], got .*656\]"),
        (DECODE, "q", lambda q: q[..., :64], ValueError, "q's last dimension .* got 64"),
        (DECODE, "k_cache", lambda c: c.bfloat16(), TypeError, "k_cache must be .* got torch.bfloat16"),
        (DECODE, "k_cache", lambda c: c[:, ::2], ValueError, "k_cache must have contiguous pages, got strides"),
        (DECODE, "k_cache", lambda c: c[:, :0], ValueError, "k_cache must have at least one token per page"),
        (DECODE, "k_cache", elsewhere, ValueError, "k_cache must be on .* got meta"),
        (DECODE, "head_dim_v", lambda _: 128, ValueError, "head_dim_v must be 512, got 128"),
        (DECODE, "tile_scheduler_metadata", lambda _: None, TypeError, "tile_scheduler_metadata .* got NoneType"),
        (DECODE, "head_dim_v", lambda _: torch.full((2,), 512), ValueError, "head_dim_v must be 512, got tensor"),
        (DECODE, "num_splits", lambda _: 4, ValueError, "num_splits must be None, got 4"),
        (DECODE, "softmax_scale", lambda _: "1", TypeError, "softmax_scale must be a real number, got '1'"),
        (DECODE, "causal", lambda _: True, ValueError, "causal must be False .* got True"),
        (DECODE, "is_fp8_kvcache", lambda _: False, ValueError, "is_fp8_kvcache must be True .* got False"),
        (DECODE, "indices", lambda i: i[:, :2], ValueError, r"indices must have shape \[2, 3, topk\], got"),
        (DECODE, "attn_sink", elsewhere, ValueError, "attn_sink must be on .* got meta"),
        (DECODE, "topk_length", lambda n: n.long(), TypeError, "topk_length must be torch.int32"),
        (DECODE, "extra_k_cache", lambda _: None, ValueError, "got extra_indices_in_kvcache, which needs both"),
        (DECODE, "extra_k_cache", lambda c: c[..., :584], ValueError, "extra_k_cache must have shape"),
        (DECODE, "extra_indices_in_kvcache", lambda _: None, ValueError, "got extra_k_cache, which needs both"),
        (DECODE, "extra_indices_in_kvcache", lambda i: i[:1], ValueError, "extra_indices_in_kvcache must have shape"),
        (DECODE, "extra_topk_length", lambda n: n[None], ValueError, r"extra_topk_length must have shape \[2\]"),
        (Decode(1, 1, 1, 512, Scope(1)), "extra_topk_length", lambda _: 1, ValueError, "got extra_topk_length"),
        (DECODE, "indices", lambda _: None, ValueError, "got attn_sink, which needs indices"),
        (PLAIN, "is_fp8_kvcache", lambda _: True, TypeError, "k_cache must be torch.uint8 .* got torch.bfloat16"),
        (PLAIN, "k_cache", lambda c: c.expand(-1, -1, 2, -1), ValueError, r"k_cache must have shape .*, 1, 576\], got"),
        (PLAIN, "extra_k_cache", lambda c: c.half(), TypeError, "extra_k_cache must be torch.bfloat16, got"),
        (DENSE, "k_cache", lambda c: c.half(), TypeError, "k_cache must be torch.bfloat16, got torch.float16"),
        (DENSE, "k_cache", lambda c: c[:, :, [0, 1, 1]], ValueError, "k_cache must have .* divides q's 4, got 3"),
        (DENSE, "k_cache", lambda c: c[:, :0], ValueError, "k_cache must have at least one token per page"),
        (DENSE, "block_table", lambda _: None, TypeError, "block_table must be a tensor, got NoneType"),
        (DENSE, "block_table", lambda t: t[:1], ValueError, r"block_table must have shape \[2, max_blocks\], got"),
        (DENSE, "cache_seqlens", lambda n: n.long(), TypeError, "cache_seqlens must be torch.int32, got torch.int64"),
        (DENSE, "cache_seqlens", elsewhere, ValueError, "cache_seqlens must be on .* got meta"),
        (DENSE, "topk_length", lambda _: 1, ValueError, "got topk_length, which needs indices"),
        (VARLEN, "q", lambda q: q.float(), TypeError, "q must be .* got torch.float32"),
        (VARLEN, "k", lambda k: k[..., :64], ValueError, r"k must have shape \[total_kv, h_kv, 128\], got"),
        (VARLEN, "v", lambda v: v[1:], ValueError, r"v must have shape \[7, 1, d_v\], got \[6, 1, 128\]"),
        (VARLEN, "v", lambda v: v.repeat(1, 1, 3), ValueError, "v must have 1 to 256 channels, got 384"),
        (VARLEN, "cu_seqlens_qo", lambda n: n[:0], ValueError, "cu_seqlens_qo must have at least one entry"),
        (VARLEN, "cu_seqlens_kv", lambda n: n[1:], ValueError, r"cu_seqlens_kv must have shape \[3\], got \[2\]"),
        (VARLEN, "dropout_p", lambda _: 0.1, ValueError, "dropout_p must be 0, got 0.1"),
        (KV_PACKED, "kv", lambda kv: kv.expand(-1, 2, -1), ValueError, "k must have .* divides q's 1, got 2"),
        (KV_PACKED, "head_dim_qk", lambda _: 64, ValueError, r"q must have shape \[total_q, h_q, 64\], got"),
        (QKV_PACKED, "head_dim_qk", lambda _: 192, ValueError, "head_dim_qk must cut qkv's 384 channels .* got 192"),
        (QKV_PACKED, "head_dim_qk", lambda _: 128.0, TypeError, "head_dim_qk must be an integer, got 128.0"),
        (QKV_PACKED, "cu_seqlens", lambda n: n.long(), TypeError, "cu_seqlens must be torch.int32, got torch.int64"),
        (Append(2, 512), "k", lambda k: k.float(), TypeError, "k must be torch.bfloat16, got torch.float32"),
        (Append(2, 512), "k", lambda k: k.new_ones(2, 1, 576), ValueError, r"k_cache must have shape .*656\], got"),
        (Append(2, 512), "slots", lambda s: s.float(), TypeError, "slots must be .* got torch.float32"),
        (Append(2, 512), "slots", lambda s: s[:1], ValueError, r"slots must have shape \[2\], got \[1\]"),
        (Quantize(1, 2, 512), "k", lambda k: k[..., :64], ValueError, "k's last dimension .* got 64"),
        (Quantize(1, 2, 512), "k", lambda k: k[:, :0], ValueError, "k must have at least one token per page"),
        (
            Dequantize(1, 1, 576),
            "k_cache",
            lambda c: c[..., :576],
            ValueError,
            r"k_cache must have shape .* got .*576\]",
        ),
        (Allocate(), "num_blocks", lambda _: -1, ValueError, "num_blocks must be at least 0, got -1"),
        (Allocate(), "page_block_size", lambda _: 4.0, TypeError, "page_block_size must be an integer, got 4.0"),
        (Allocate(), "head_dim", lambda _: 656, ValueError, "head_dim must be 512 or 576, got 656"),
    ],
)
def test_bad_input_is_named_before_anything_runs(mla, make, case, name, spoil, error, message):
    problem = make(case)
    with recording_paths() as taken, pytest.raises(error, match=f"^{message}"):
        problem.call(mla, **{name: spoil(problem.arguments.get(name))})
    assert not taken
    assert not problem.arguments.get("tile_scheduler_metadata", mla.FlashMLASchedMeta()).have_initialized


@pytest.mark.parametrize(
    ("case", "op", "names"),
    [
        (Prefill(1, 64, 576, 64), "sparse_prefill", "q kv indices sm_scale attn_sink topk_length"),
        (
            Decode(1, 1, 64, 576, Scope(64), scale=0.1),
            "sparse_decode",
            "q k_cache indices - - - - softmax_scale - is_fp8_kvcache batch_invariant",
        ),
        (DENSE, "dense_decode", "q k_cache block_table cache_seqlens softmax_scale causal batch_invariant"),
        (VARLEN, "varlen", "q k v cu_seqlens_qo cu_seqlens_kv softmax_scale causal"),
        (Quantize(2, 3, 512), "quantize_k_cache", "k"),
        (Dequantize(2, 3, 512), "dequantize_k_cache", "k_cache"),
        (Append(2, 512), "append_k_cache", "k_cache k slots"),
    ],
)
def test_ops_agree_with_their_schemas_and_fakes(mla, make, case, op, names):
    problem = make(case)
    arguments = tuple(problem.arguments.get(name) for name in names.split())
    report = torch.library.opcheck(getattr(mla._ops.ops, op), arguments, test_utils=("test_schema", "test_faketensor"))
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_runs_on_the_current_stream(mla, make, path):
    problem = make(DECODE)
    with taking(path):
        expected = problem.call(mla)
        q, stream = torch.zeros_like(problem.arguments["q"]), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # so that a launch on any other stream would still find zeros in q
            results = problem.call(mla, q=q.copy_(problem.arguments["q"]))
        stream.synchronize()
    assert all(torch.equal(bits(result), bits(wanted)) for result, wanted in zip(results, expected, strict=True))


@pytest.mark.parametrize("workload", ["prefill", "decode"])
@pytest.mark.slow
def test_kernels_benchmark_script_verifies(mla, device, workload):
    script = ROOT / "kernels" / "flash-mla" / "benchmarks" / "benchmark.py"
    benchmark = runpy.run_path(str(script))["SparseMLA"]()
    benchmark.kernel, benchmark.device = mla, device
    if device == "cpu":
        benchmark.prefill_tokens, benchmark.decode_batch, benchmark.context = 1, 1, 256
    torch.manual_seed(benchmark.seed)
    getattr(benchmark, f"setup_{workload}")()
    getattr(benchmark, f"benchmark_{workload}")()
    assert torch.allclose(benchmark.out, getattr(benchmark, f"verify_{workload}")(), atol=1e-2)
