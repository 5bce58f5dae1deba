"""lean-attention's cases for the shared tests.

Lean's programs cut the batch wherever an even share ends, and on Hopper they prefetch across requests. So beside the
usual edges these vary how requests fall across programs. Most share one dtype and head size, and so their binaries.
"""

from dataclasses import replace
from functools import partial

import torch

from dropin.suites.lean_attention.block_tables import BlockTable
from dropin.suites.lean_attention.cases import Attention, Merge
from dropin.suites.lean_attention.model_caches import Dense, Paged

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2, E4M3FNUZ = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz

GROUPS = ((2, 2), (8, 2), (14, 2), (8, 1), (18, 2), (16, 1), (24, 1), (48, 2))
FP8_PAIRS = {
    "e4m3-bf16": {"kv_dtype": E4M3},
    "e4m3-fp16": {"kv_dtype": E4M3, "dtype": FP16},
    "e5m2-bf16": {"kv_dtype": E5M2},
    "e5m2-fp16": {"kv_dtype": E5M2, "dtype": FP16},
}
SCORE_OPTIONS = {"logit_cap": 2.0, "sinks": FP32, "temperature_len": 16}
MLA = {"heads": 16, "kv_heads": 1, "head_size": 576, "value_size": 512, "layout": "mla"}

GATE_AND_LSE = {"gated": True, "writes_lse": True}
PAGED_MLA = {"heads": 16, "kv_heads": 1, "head_size": 576, "value_size": 512}
CAP_AND_SINKS = {"cap": 2.0, "has_sinks": True}

FEW = (300, 0, 17)
lean = partial(Attention, "lean", lengths=FEW, programs=5)
split = partial(Attention, "split", lengths=FEW, splits=2)
simple = partial(Attention, "simple", lengths=FEW)


def on_both(name, **options):
    return {f"lean-{name}": lean(**options), f"split-{name}": split(**options)}


PARITY = {
    **{f"lean-h{h}/{kv}": lean(heads=h, kv_heads=kv, lengths=(300, 5)) for h, kv in GROUPS},
    **{f"split-h{h}/{kv}": split(heads=h, kv_heads=kv, lengths=(70,)) for h, kv in ((2, 2), (14, 2), (48, 2))},
    **{f"lean-p{p}": lean(programs=p, lengths=(1, 600, 0, 33)) for p in (1, 3, 11)},
    **{f"lean-{name}": lean(**pair) for name, pair in FP8_PAIRS.items()},
    "split-e4m3-fp16": split(**FP8_PAIRS["e4m3-fp16"]),
    "lean-e4m3fnuz": lean(kv_dtype=E4M3FNUZ),
    "lean-fp8-huge-queries": lean(kv_dtype=E4M3, query_unit=2.0**60),
    "lean-fp8-tiny-queries": lean(kv_dtype=E4M3, query_unit=2.0**-60),
    **on_both("tensor-scales", lengths=(200, 0), kv_dtype=E4M3, scale_dtype=FP32),
    "simple-tensor-scales-score-options": simple(lengths=(200,), scale_dtype=BF16, **SCORE_OPTIONS),
    **on_both("all-empty", lengths=(0, 0)),
    **on_both("score-options", **SCORE_OPTIONS),
    **on_both("bias-after-score-options", bias_reach=40, **SCORE_OPTIONS),
    **on_both("mla", has_mla=True, lengths=(70, 3), **MLA),
    **on_both("fp32-d13", dtype=FP32, head_size=13),
    **on_both("unaligned-d80-v48", head_size=80, value_size=48, layout="unaligned"),
    **on_both("rising", scores="rising", lengths=(700,)),
    **on_both("gate-lse", lengths=(200, 0, 9), heads=3, kv_heads=1, **GATE_AND_LSE),
    "normal-lse-beside-sinks": Attention("normal", (40,), heads=2, sinks=FP32, writes_lse=True),
    "grouped-gate-d80-v48": Attention("grouped", (40,), 2, 1, 80, 48, gated=True, splits=1),
    "lean-d64-int64-fp32-out": lean(head_size=64, index_dtype=torch.int64, out_dtype=FP32),
    "lean-strided-pages": lean(layout="strided", page_size=16),
    "lean-by-head": lean(layout="by-head"),
    "lean-one-split-one-kv-head": lean(lengths=(300,), heads=1, kv_heads=1, splits=1, layout="strided"),
    "lean-sharp": lean(scores="sharp"),
    "lean-largest-cap": lean(lengths=(70,), logit_cap=2.0**120),
    "lean-zero-scale": lean(scale=0.0),
    "lean-negative-scale": lean(scale=-0.1),
    "split-more-splits-than-chunks": split(splits=7, varying=True, layout="strided", page_size=64),
    "grouped-mha": Attention("grouped", (70,), heads=2),
    "grouped-mla-own-values": Attention("grouped", (70,), 4, 1, 288, 256),
    "normal-gqa": Attention("normal", (70,), **SCORE_OPTIONS),
    "simple-score-options": simple(**SCORE_OPTIONS),
    "simple-e4m3": simple(kv_dtype=E4M3),
    "simple-mla": simple(lengths=(70, 0), **MLA),
    "invariant": Attention("invariant", (1100, 0, 70), heads=4, kv_heads=1),
    "invariant-score-options": Attention("invariant", (70, 0), heads=4, kv_heads=1, **SCORE_OPTIONS),
    "dense": Dense(1, 300, head_size=64),
    "dense-padded-queries": Dense(2, 150, "padded", "sliced", queries=2, heads=2, kv_heads=1),
    "dense-least-cap-sinks": Dense(2, 70, "least", heads=4, **CAP_AND_SINKS),
    "dense-by-head-d80-v48": Dense(
        2, 9, "by-head", "by-token", queries=2, heads=2, kv_heads=1, head_size=80, value_size=48
    ),
    "paged": Paged((150, -1, 0), heads=2, kv_heads=1),
    "paged-window-cap-sinks": Paged((31,), queries=2, heads=4, window=(9, -1), by_head=True, **CAP_AND_SINKS),
    "table-layered": BlockTable((150, 0), heads=2, kv_heads=1, layout="layered"),
    "table-e4m3-window-cap": BlockTable((70,), heads=2, kv_dtype=E4M3, window=21, logit_cap=2.0, layout="flat"),
    "table-mla-e4m3-one-split": BlockTable((19,), kv_dtype=E4M3, splits=1, **PAGED_MLA | {"heads": 2}),
    "merge": Merge(3, 2, 4, 128),
    "merge-tokens": Merge(3, 2, 4, 128, tokens=3),
    "merge-one-shard": Merge(1, 2, 4, 128),
    "merge-fp32-d13": Merge(9, 2, 4, 13, FP32),
}

_RAGGED = (0, 20000, 1, 0, 0, 255, 256, 257, 511, 512, 513, 3000, 31, 1025, 0)
_BATCHES = {
    "tiny": tuple(n * n % 7 for n in range(700)),
    "short": tuple(n * 37 % 600 * (n % 5 > 0) for n in range(200)),
    "one-huge": (*range(40), 100_000, *range(40)),
    "mostly-empty": (*[0] * 1100, 5000, *[0] * 1100, 1, 0),
    "one-token": (1,),
}
full_lean = partial(Attention, "lean", lengths=_RAGGED)

_SCHEDULES = {
    **{f"lean-{name}": full_lean(lengths=lengths) for name, lengths in _BATCHES.items()},
    **{f"lean-{name}-e4m3": full_lean(lengths=lengths, kv_dtype=E4M3) for name, lengths in _BATCHES.items()},
    **{f"split-{name}": split(lengths=lengths, splits=8) for name, lengths in _BATCHES.items()},
    **{f"lean-ragged-h{h}/{kv}": full_lean(heads=h, kv_heads=kv) for h, kv in GROUPS},
    **{f"lean-ragged-p{p}": full_lean(heads=32, kv_heads=8, programs=p) for p in (1, 3, 8, 61, 1000)},
    **{f"lean-ragged-{name}": full_lean(**pair) for name, pair in FP8_PAIRS.items()},
    "lean-short-p3-h48/2": full_lean(lengths=_BATCHES["short"], heads=48, programs=3),
    "lean-ragged-d64": full_lean(head_size=64, index_dtype=torch.int64, out_dtype=FP32),
    # The Hopper kernel's register layouts differ with the head size, the element size and 8 or 16 heads.
    "lean-ragged-d64-h16": full_lean(heads=16, kv_heads=1, head_size=64),
    "lean-ragged-d64-e4m3": full_lean(head_size=64, kv_dtype=E4M3),
    "lean-ragged-d64-h16-e5m2": full_lean(heads=16, kv_heads=1, head_size=64, kv_dtype=E5M2),
    "lean-ragged-h16-e4m3": full_lean(heads=16, kv_heads=1, kv_dtype=E4M3),
    "lean-ragged-score-options": full_lean(**SCORE_OPTIONS),
    "lean-ragged-rising": full_lean(scores="rising", programs=7),
    "lean-ragged-mla": full_lean(has_mla=True, **MLA | {"heads": 128}),
    "lean-d1024": full_lean(lengths=FEW, head_size=1024),
    "split-792": split(lengths=_RAGGED, splits=792),
    "lean-varying": full_lean(varying=True),
    "split-varying": split(lengths=_RAGGED, splits=16, varying=True),
    "simple-varying-e4m3": simple(lengths=_RAGGED, kv_dtype=E4M3, varying=True),
    "invariant-varying": Attention("invariant", _RAGGED, varying=True),
    "lean-varying-tensor-scales": full_lean(varying=True, kv_dtype=E4M3, scale_dtype=FP32),
    "grouped-varying-tensor-scales": Attention("grouped", _RAGGED, varying=True, scale_dtype=torch.float64),
    "lean-ragged-lse-beside-sinks": full_lean(writes_lse=True, **SCORE_OPTIONS),
    "lean-ragged-gate-d64-h48/2": full_lean(heads=48, head_size=64, gated=True),
    "lean-ragged-gate-lse-h16-e4m3": full_lean(heads=16, kv_heads=1, kv_dtype=E4M3, **GATE_AND_LSE),
    "lean-varying-gate-lse": full_lean(varying=True, **GATE_AND_LSE),
    "split-varying-gate-lse": split(lengths=_RAGGED, splits=16, varying=True, **GATE_AND_LSE),
    "merge-many": Merge(8, 300, 32, 128),
}

latent = partial(Attention, "simple", _RAGGED, **MLA)
_SMALL_MLA = {"head_size": 288, "value_size": 256}
# Hopper's tiles have 16, 32 or 64 heads. A lone request has a merge of its own, and brief calls smaller tiles.
_LATENT = {
    **{f"mla-h{h}": latent(heads=h) for h in (5, 32, 96)},
    **{f"mla-h{h}-e4m3": latent(heads=h, kv_dtype=E4M3) for h in (16, 20, 128)},
    **{f"mla-{name}": replace(latent(), lengths=lengths) for name, lengths in _BATCHES.items()},
    "mla-h96-short": replace(latent(heads=96), lengths=_BATCHES["short"]),
    "mla-h128-short-e4m3": replace(latent(heads=128, kv_dtype=E4M3), lengths=_BATCHES["short"]),
    **{f"mla-h{h}-alone": replace(latent(heads=h), lengths=(20000,)) for h in (16, 96)},
    **{f"mla-h{h}-{scores}": latent(heads=h, scores=scores) for h in (16, 96) for scores in ("sharp", "rising")},
    "mla-h64-tiny": replace(latent(heads=64), lengths=_BATCHES["tiny"]),
    "mla-h128-brief-e4m3": replace(latent(heads=128, kv_dtype=E4M3), lengths=(256, 0, 257, 3)),
    "mla-fp16-rising": latent(heads=64, dtype=FP16, scores="rising", index_dtype=torch.int64, out_dtype=FP32),
    "mla-e4m3-huge-queries": latent(kv_dtype=E4M3, query_unit=2.0**60),
    "mla-no-rope-e4m3": latent(heads=64, head_size=512, kv_dtype=E4M3),
    "mla-d288-two-kv-heads": latent(heads=80, kv_heads=2, **_SMALL_MLA, **SCORE_OPTIONS),
    "mla-d288-e5m2-fp16": latent(**_SMALL_MLA, **FP8_PAIRS["e5m2-fp16"]),
    "mla-lean-gate-lse-p7": full_lean(has_mla=True, programs=7, **MLA | {"heads": 40}, **GATE_AND_LSE),
    "mla-split-varying": split(lengths=_RAGGED, splits=16, varying=True, has_mla=True, **MLA | {"heads": 40}),
    "mla-invariant-varying": replace(latent(heads=96, varying=True), route="invariant"),
}

# Hopper pads channels to 64 or 128, and gives a tile several KV heads in a large batch.
_NARROW = {
    **{f"lean-ragged-d{d}-v{v}": full_lean(head_size=d, value_size=v) for d, v in ((34, 34), (100, 48), (136, 72))},
    "lean-ragged-d72-e4m3": full_lean(head_size=72, kv_dtype=E4M3),
    # Rows at any address. Only the first pool is whole runs of 16 bytes; the others end with a row that is in use.
    "lean-ragged-unaligned": full_lean(layout="unaligned", spare_slots=3),
    "lean-d127": full_lean(lengths=(300, 0, 17), heads=3, kv_heads=1, head_size=127, spare_slots=-1),
    "lean-d61-v3-e4m3": full_lean(lengths=FEW, head_size=61, value_size=3, kv_dtype=E4M3, spare_slots=-1),
    **{
        f"lean-short-h{h}/{kv}": full_lean(lengths=_BATCHES["short"], heads=h, kv_heads=kv, sinks=FP32)
        for h, kv in ((16, 16), (12, 4), (42, 6))
    },
    "lean-short-h16/8-d64-e4m3": full_lean(
        lengths=_BATCHES["short"], heads=16, kv_heads=8, head_size=64, kv_dtype=E4M3
    ),
    "lean-two-long-score-options": full_lean(lengths=(30000, 700), heads=7, kv_heads=1, **SCORE_OPTIONS),
    **{f"invariant-{name}": Attention("invariant", lengths) for name, lengths in _BATCHES.items()},
}

# A quarter of these pools lies past 2^31 elements.
_HUGE_POOL = {"lengths": (3000, 70), "layout": "interleaved", "spare_slots": 5_600_000}
_LIMITS = {
    **on_both("pool-past-2^31", **_HUGE_POOL),
    "lean-fp8-pool-past-2^31": lean(kv_dtype=E4M3, **_HUGE_POOL),
}

# The shapes of SGLang's own test of Lean, which holds split-K to be right.
_UPSTREAM_MODELS = {"qwen": (28, 4), "llama": (32, 8)}
_UPSTREAM = {
    f"{route}-{model}-{name}": Attention(route, lengths, *heads, dtype=FP16, splits=8, **options)
    for route in ("lean", "split")
    for model, heads in _UPSTREAM_MODELS.items()
    for name, lengths, options in (
        *((f"b{b}-{s}", (s,) * b, {}) for b in (1, 8) for s in (8192, 32768)),
        *((f"b{b}-{s}-e4m3", (s,) * b, {"kv_dtype": E4M3}) for b in (1, 8) for s in (8192, 32768)),
        *((f"page{page}", (8192, 8192), {"page_size": page}) for page in (16, 64)),
    )
}

_MASKS = (None, "padded", "least", "scattered", "shared", "by-head")
_PAGED = (0, 5000, -1, 15, 16, 17, 1023, 1024, 20000, -1)
_MODEL_CACHES = {
    **{f"dense-{mask}-d{d}": Dense(3, 5003, mask, queries=3, head_size=d) for mask in _MASKS for d in (64, 128)},
    **{f"dense-d{d}": Dense(2, 1500, "padded", head_size=d) for d in (80, 96, 256)},
    **{f"dense-{n}-tokens": Dense(5, n, "scattered") for n in (0, 1, 127, 128, 129, 513)},
    "dense-llama-32k": Dense(1, 32769, heads=32, kv_heads=8, head_size=64),
    "dense-h16-fp16": Dense(2, 3000, "least", "sliced", heads=32, dtype=FP16, **CAP_AND_SINKS),
    "dense-mha-many": Dense(70, 300, "padded", "by-token", queries=16, heads=4, kv_heads=4, head_size=64),
    "dense-d127": Dense(3, 1001, "padded", heads=3, kv_heads=1, head_size=127),
    "dense-d192-v128": Dense(2, 1500, "least", head_size=192, value_size=128),
    "dense-fp32": Dense(2, 1500, "least", head_size=64, dtype=FP32),
    **{f"paged-page{size}": Paged(_PAGED, page_size=size) for size in (1, 24, 256)},
    "paged-queries-d64": Paged(_PAGED, queries=5, head_size=64, **CAP_AND_SINKS),
    "paged-both-sides": Paged(_PAGED, queries=5, causal=False, window=(1500, 2), by_head=True),
    "paged-read-only-d192-v80": Paged(_PAGED, appends=False, queries=2, head_size=192, value_size=80),
    "paged-many": Paged(tuple(n * 37 % 90 - 1 for n in range(700)), queries=2),
    "table-varying-e4m3": BlockTable(_RAGGED, kv_dtype=E4M3, varying=True),
    "table-window-d64-int64": BlockTable(_RAGGED, head_size=64, window=512, page_size=1, index_dtype=torch.int64),
    "table-mla": BlockTable(_RAGGED, page_size=64, layout="layered", **PAGED_MLA),
    "table-mla-e4m3-window": BlockTable(_RAGGED, kv_dtype=E4M3, window=300, **PAGED_MLA),
    "table-one-split": BlockTable(_RAGGED, splits=1, layout="flat"),
}

GPU_PARITY = _LATENT | _NARROW | _SCHEDULES | _LIMITS | _UPSTREAM | _MODEL_CACHES

REPLAYED = ["lean-varying", "split-varying", "simple-varying-e4m3", "invariant-varying", "merge-many"]
REPLAYED += ["lean-varying-tensor-scales", "grouped-varying-tensor-scales"]
REPLAYED += ["dense-padded-d64", "paged-queries-d64", "table-varying-e4m3", "lean-varying-gate-lse"]
REPLAYED += ["mla-split-varying", "mla-invariant-varying"]

TRACED = ["lean-tensor-scales", "split-bias-after-score-options", "simple-mla", "merge", "merge-tokens"]
TRACED += ["dense-least-cap-sinks", "paged-window-cap-sinks", "table-e4m3-window-cap", "lean-gate-lse"]

_PROBE = {"lengths": (70, 3, 17), "heads": 6, "kv_heads": 3}
PROBED = {
    "probe-lean": lean(**_PROBE, **SCORE_OPTIONS),
    "probe-split": split(**_PROBE, splits=3, writes_lse=True),
    "probe-grouped": Attention("grouped", (70,), heads=4),
    "probe-normal": Attention("normal", (70,), heads=2),
    "probe-simple": simple(**_PROBE, kv_dtype=E4M3),
    "probe-dense": Dense(3, 5, "padded", heads=4, has_sinks=True),
    "probe-paged": Paged((17, 3), heads=4, has_sinks=True),
    "probe-table": BlockTable((17, 3), heads=4, kv_dtype=E4M3),
    "probe-merge": Merge(3, 3, 4, 128),
}

UNPROBED = dict.fromkeys(
    ("_lean_decode_launch_params", "lean_capture_policy", "lean_decode_seqlen_gate"), "takes no tensor"
) | dict.fromkeys(("flash_attn_forward", "dense_decode_declines"), "takes what torch takes; see test_interface.py")
CONTIGUOUS_ONLY = ()

# These cases' scratch has room to spare. test_bad_input.py gives them too little.
_SPARE = "kv_indices:0 num_kv_splits:0 attn_logits:0 attn_lse:0 attn_lse:1 attn_lse:2 attn_lse:rank"
ACCEPTED = {
    **{f"decode_attention_fwd{route}": _SPARE for route in ("", "_grouped", "_normal")},
    "decode_attention": "q:0 v_cache:2 kv_indices:0",
    "decode_attention_dense": "v_cache:3",
    "decode_attention_fwd_paged": "req_to_token:1 k_scale:rank v_scale:rank",
    "flash_attn_with_kvcache": "block_table:1",
    "merge_attention_states": "outputs:3",
}

BATCHED = {
    "lean": lambda batch: lean(lengths=(2,) * batch),
    "split": lambda batch: split(lengths=(2,) * batch),
    "simple": lambda batch: simple(lengths=(2,) * batch),
    "invariant": lambda batch: Attention("invariant", (2,) * batch),
    "dense": lambda batch: Dense(batch, 2, "padded"),
    "paged": lambda batch: Paged((2,) * batch, page_size=4),
    "table": lambda batch: BlockTable((2,) * batch, page_size=4),
    "merge": lambda batch: Merge(2, batch, 4, 128),
}


def growing(route, **options):
    return lambda length: Attention(route, (length, 3), **{"heads": 4, "head_size": 64} | options)


GROWING = {
    **{route: growing(route) for route in ("lean", "split", "grouped", "normal", "simple", "invariant")},
    **{f"{route}-by-head": growing(route, layout="by-head") for route in ("lean", "split", "simple")},
    "simple-e4m3-by-head": growing("simple", kv_dtype=E4M3, layout="by-head"),
    "simple-mla": growing("simple", kv_heads=1, value_size=32, layout="mla"),
    "lean-bias": lambda length: growing("lean", bias_reach=length)(length),
    "invariant-bias": lambda length: growing("invariant", bias_reach=length)(length),
    "lean-scales": lambda length: lean(lengths=(3,), scale=1 / length),
    "dense": lambda length: Dense(1, length, heads=4, head_size=64),
    "dense-padded": lambda length: Dense(2, length, "padded", heads=4, head_size=64),
    # A server allocates its cache once.
    "table": lambda length: BlockTable((length,), heads=4, head_size=64, page_size=4, pages=512, splits=length // 4),
    "merge-tokens-batch": lambda length: Merge(2, length - 999, 4, 64, tokens=2),
    "merge-batch": lambda length: Merge(2, length - 999, 4, 64),
}

# The latent kernel spills between segments, and hardly within one.
SPILL_BUDGETS = {"attend_latent": (20, 150)}
STACK_BUDGETS = {"attend_lean": (96, 64), "merge_lean": (0, 64), "merge_splits": (0, 64)}


def compiled_calls(kernel, path):
    arch = kernel._runtime.device.describe_device(None).arch
    cases = [lean(), lean(kv_dtype=E4M3, **SCORE_OPTIONS)]
    if path == "ampere":
        cases += [lean(lengths=(2,) * 70, head_size=61, dtype=FP16, kv_dtype=E5M2)] * (arch == "sm_86")
        return [case.build(kernel) for case in cases]
    cases += [simple(kv_dtype=E4M3, scale_dtype=FP32), Dense(2, 70, "least", queries=2)]
    if path == "hopper":
        cases += [lean(heads=32, head_size=64, dtype=FP16, kv_dtype=E5M2, index_dtype=torch.int64)]
        cases += [lean(lengths=(2,) * 70, head_size=72), lean(head_size=127), Attention("invariant", FEW, **MLA)]
        cases += [simple(lengths=(2,) * 70, **MLA | {"heads": 128}, kv_dtype=dtype) for dtype in (None, E4M3)]
    else:
        cases += [Attention("invariant", FEW, bias_reach=8, **MLA), Merge(2, 2, 4, 128)]
        cases += [Merge(2, 2, 4, 128, tokens=3), *[simple(**MLA)] * (arch == "sm_86")]
    # These add little to the kernels above, so one target of each vendor stands for the rest.
    if arch in ("sm_90", "gfx942"):
        cases += [Paged(FEW), lean(**GATE_AND_LSE), BlockTable(FEW, kv_dtype=E4M3)]
        return [*(case.build(kernel) for case in cases), _in_rounds(kernel)]
    return [case.build(kernel) for case in cases]


def _in_rounds(kernel):
    problem = Attention("invariant", (2,) * 200, heads=16, kv_heads=1).build(kernel)
    problem.arguments["kv_indices"] = torch.empty(1 << 25, dtype=torch.int32)
    return problem


def swept_calls(kernel):
    for lengths in ((1,), (16, 4096), (5,) * 16, (64,) * 67):
        for case in (lean(), split()):
            yield replace(case, lengths=lengths).build(kernel)
