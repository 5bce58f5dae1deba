"""flash-mla's cases for the shared tests.

The Hopper path is persistent, pipelined and shares keys among programs, so beside the usual edges these vary how
many key blocks a tile has, and how tiles fall across multiprocessors.
"""

from functools import partial

import torch

from dropin.suites.flash_mla.caches import Append, Dequantize, Quantize
from dropin.suites.flash_mla.cases import Decode, Into, Prefill, Scope
from dropin.suites.flash_mla.dense import Dense, DenseFp8
from dropin.suites.flash_mla.varlen import Varlen

from . import format_cases
from .compiled_cases import SPILL_BUDGETS, STACK_BUDGETS, SWEPT_VARIANTS, check_binary, compiled_calls, swept_calls  # noqa: F401
from .format_cases import ragged
from .shorthands import FP16, WIDE, plain, trained

DIMS = (576, 512)
HEADS = (1, 3, 16, 64, 65, 128, 130)
TOPKS = (0, 1, 63, 64, 65, 200)
PAGES = (1, 2, 53, 61, 64, 69, 256, 576)
BATCHES = (1, 2, 3, 5, 8, 13, 17, 24, 33, 37, 50, 64, 66, 67, 74, 100, 128, 132, 133, 199, 255, 256)


def alternating(values):
    """Each value with one of the two head dimensions in turn."""
    return [(value, DIMS[position % 2]) for position, value in enumerate(values)]


# Lengths around a tile's, sequences without queries or without keys, and more queries than keys.
SEQUENCES = ((70, 135), (0, 9), (3, 0), (1, 1), (66, 20))

PARITY = {
    "dense-ragged": Dense([700, 0, 1, 64, 65]),
    "dense-tokens": Dense([0, 1, 3, 66, 129], s_q=4, heads=9, page_size=53, dtype=FP16),
    "dense-not-causal": Dense([2, 66], s_q=3, heads=3, head_dim=512, causal=False, page_size=1),
    "dense-kv-heads": Dense([65, 400], s_q=2, heads=6, kv_heads=2, page_size=256, strides="strided"),
    "dense-row-tiles": Dense([2, 130], s_q=2, heads=63, scale=-0.04),
    "dense-no-pages": Dense([0, 0], unused_pages=0),
    "dense-unaligned": Dense([70], heads=3, kv_heads=3, page_size=2, strides="unaligned"),
    "dense-rising-invariant": Dense([300], scores="rising", batch_invariant=True),
    "dense-leftpad": Dense([400, 70, 9, 9, 66], 2, 3, page_size=53, leftpad=[131, 69, -4, 2**31 - 1, 0]),
    "dense-rope-apart": Dense([70, 3], 2, 4, 2, page_size=16, leftpad=[17, 3], rope_apart=True),
    "dense-rope-apart-strided": Dense([70], heads=3, page_size=16, strides="strided", rope_apart=True),
    "decode-rope-apart": plain(2, 1, 3, 576, ragged(70, 53, tokens=200), rope_apart=True),
    "decode-rope-apart-strided": plain(1, 1, 3, 576, Scope(9, 3, tokens=20), strides="strided", rope_apart=True),
    "decode-bf16-cache": plain(2, 2, 65, 576, ragged(70, 53), Scope(65, 1), strides="strided"),
    "decode-fp16-cache": Decode(1, 1, 3, 512, Scope(400, 2), cache_dtype=FP16),
    "dense-fp8": DenseFp8(Dense([400, 0, 1, 64, 65], s_q=2, heads=3), as_vllm=True),
    "dense-fp8-kv-heads": DenseFp8(Dense([3, 130], s_q=2, heads=18, kv_heads=2, page_size=128, scale=-0.04)),
    "dense-fp8-leftpad": DenseFp8(Dense([70, 9], heads=2, head_dim=512, page_size=5, leftpad=[7, 0])),
    "dense-fp8-into": Into(DenseFp8(Dense([70], heads=2, causal=False, batch_invariant=True))),
    "dense-into": Into(Dense([70, 3], heads=4, kv_heads=2)),
    "decode-into": Into(Decode(2, 1, 3, 576, Scope(9, tokens=64))),
    "prefill-into-base-2": Into(Prefill(4, 8, 576, 70, s_kv=90, in_base_2=True), spare_heads=56),
    "prefill-dq": Prefill(4, 15, 576, 70, differentiated=("q", "attn_sink")),
    "varlen": Varlen(SEQUENCES, margin=3),
    "varlen-grouped-d192": Varlen([(40, 70)], 4, 2, WIDE, causal=False, packing="kvpacked", strides="strided"),
    "varlen-qkvpacked-fp16": Varlen([(20, 20), (5, 5)], packing="qkvpacked", dtype=FP16, scale=-0.3, lse_gradient=True),
    "varlen-d40-d72": Varlen([(33, 40)], dims=(40, 72), strides="unaligned"),
    "varlen-lse-loss": Varlen([(5, 9), (3, 0), (4, 2)], 2, margin=1, strides="strided", lse_gradient=True),
    "varlen-no-keys": Varlen([(3, 0)]),
    **{f"prefill-h{h}-d{d}": Prefill(4, h, d, 130) for h, d in alternating(HEADS)},
    **{f"prefill-k{k}-d{d}": Prefill(4, 64, d, k) for k, d in alternating(TOPKS)},
    "prefill-k2048": Prefill(1, 64, 576, 2048, s_kv=4096),
    "prefill-all-valid": Prefill(2, 64, 576, 256, invalid=False, sink=False),
    "prefill-more-indices-than-keys": Prefill(4, 64, 512, 128, s_kv=9),
    "prefill-no-keys": Prefill(2, 64, 576, 64, s_kv=0),
    "prefill-ragged": Prefill(24, 64, 576, 130, lengths="ragged"),
    "prefill-ragged-split": Prefill(4, 64, 512, 300, lengths="ragged", sink=False),
    "prefill-zero-lengths": Prefill(3, 64, 576, 256, lengths="zero"),
    "prefill-zero-scale": Prefill(4, 64, 576, 130, scale=0.0),
    "prefill-negative-scale": Prefill(4, 64, 576, 300, scale=-0.5),
    "prefill-sharp": Prefill(3, 64, 576, 400, scores="sharp"),
    "prefill-rising": Prefill(2, 64, 576, 640, scores="rising"),
    **{f"prefill-fp16-k{k}-d{d}": Prefill(2, 64, d, k, dtype=torch.float16) for k in (200, 640) for d in DIMS},
    **{f"prefill-strided-d{d}": Prefill(4, 65, d, 100, strides="strided") for d in DIMS},
    "prefill-unaligned": Prefill(4, 3, 576, 100, strides="unaligned"),
    **{f"decode-h{h}-d{d}": Decode(2, 2, h, d, Scope(130)) for h, d in alternating(HEADS)},
    **{f"decode-k{k}-d{d}": Decode(4, 1, 64, d, Scope(k)) for k, d in alternating(TOPKS)},
    **{f"decode-page{p}-d{d}": Decode(2, 1, 64, d, Scope(64, p)) for p, d in alternating(PAGES)},
    "decode-k2048": Decode(1, 1, 64, 576, Scope(2048, tokens=4096)),
    "decode-all-valid": Decode(1, 3, 64, 576, Scope(128), invalid=False, sink=False, scale=576**-0.55),
    "decode-no-blocks": Decode(2, 1, 64, 576, Scope(64, tokens=0)),
    "decode-ragged": Decode(24, 1, 64, 576, ragged(70)),
    **{f"decode-extra-d{d}": Decode(2, 2, 64, d, Scope(70, 61), Scope(200, 2)) for d in DIMS},
    **{f"decode-extra-ragged-d{d}": Decode(6, 1, 64, d, ragged(70, 256), ragged(130, 53)) for d in DIMS},
    "decode-only-extra-keys": Decode(2, 1, 64, 512, Scope(64, lengths="zero"), Scope(65, 2)),
    "decode-main-k0": Decode(2, 1, 64, 512, Scope(0), Scope(65, 2)),
    "decode-extra-k0": Decode(2, 1, 64, 512, Scope(65), Scope(0)),
    "decode-zero-lengths": Decode(2, 1, 64, 512, Scope(128, lengths="zero"), Scope(128, lengths="zero")),
    "decode-zero-scale": Decode(4, 1, 64, 576, Scope(130), scale=0.0),
    "decode-negative-scale": Decode(4, 1, 64, 512, Scope(130), scale=-0.04),
    "decode-sharp": Decode(3, 1, 64, 576, Scope(400), scores="sharp", scales="arbitrary"),
    **{f"decode-rising-d{d}": Decode(2, 1, 64, d, Scope(400), scores="rising") for d in DIMS},
    "decode-arbitrary-scales": Decode(2, 1, 64, 576, Scope(130), scales="arbitrary"),
    **{f"decode-mixed-scales-d{d}": Decode(2, 1, 64, d, Scope(130), scales="mixed") for d in DIMS},
    **{f"decode-tiny-scales-d{d}": Decode(2, 1, 64, d, Scope(130), scales="mixed", unit=2.0**-60) for d in DIMS},
    **{f"decode-huge-scales-d{d}": Decode(2, 1, 64, d, Scope(130), scales="mixed", unit=2.0**60) for d in DIMS},
    "decode-float8-cache": Decode(2, 1, 64, 576, Scope(64), cache_dtype=torch.float8_e4m3fn),
    "decode-int8-cache": Decode(2, 1, 64, 512, Scope(64), Scope(64), cache_dtype=torch.int8),
    **{f"decode-strided-d{d}": Decode(2, 2, 65, d, Scope(70), ragged(70), strides="strided") for d in DIMS},
    "decode-unaligned": Decode(2, 2, 3, 576, Scope(70, 53, misalignment=1), strides="unaligned", scales="mixed"),
    "decode-unaligned-extra": Decode(2, 1, 3, 512, Scope(70), Scope(70, 61, misalignment=8)),
    **{f"quantize-d{d}": Quantize(3, 53, d, strides="strided") for d in DIMS},
    "append": Append(),
    **{f"dequantize-d{d}": Dequantize(3, 53, d) for d in DIMS},
    **{f"dequantize-unaligned-d{d}": Dequantize(3, 2, d, misalignment=1) for d in DIMS},
    **format_cases.PARITY,
}

_SCHEDULES = {
    **{f"prefill-many-h{h}-d{d}": Prefill(301, h, d, 200, lengths="ragged") for h, d in alternating((*HEADS, 200))},
    **{f"prefill-many-k{k}-d{d}": Prefill(700, 64, d, k) for k in (*TOPKS, 128, 2048) for d in DIMS},
    **{f"prefill-many-short-d{d}": Prefill(1000, 64, d, 256, lengths="short") for d in DIMS},
    **{f"prefill-many-skewed-d{d}": Prefill(500, 128, d, 2048, lengths="skewed") for d in DIMS},
    **{f"prefill-many-rising-d{d}": Prefill(150, 128, d, 2048, 8192, scores="rising") for d in DIMS},
    **{f"decode-page{p}-d{d}": Decode(2, 1, 64, d, Scope(64, p)) for p, d in alternating(PAGES[::-1])},
    **{f"prefill-many-into-d{d}": Into(Prefill(301, h, d, 200), spare_heads=32) for h, d in alternating((32, 65))},
    **{f"prefill-many-base-2-d{d}": Prefill(301, 64, d, 200, in_base_2=True) for d in DIMS},
    **{f"prefill-split-into-d{d}": Into(Prefill(5, 16, d, 2048, in_base_2=True), spare_heads=48) for d in DIMS},
    "prefill-many-fp16": Prefill(300, 128, 576, 700, dtype=torch.float16, strides="strided"),
    **{f"decode-b{b}": Decode(b, 2, 128, 576, Scope(2048, tokens=16384), scales="mixed") for b in BATCHES},
    **{f"decode-b{b}-ragged": Decode(b, 1, 64, d, ragged(130, 256), ragged(1024, 2)) for b, d in alternating(BATCHES)},
    **{f"decode-many-h{h}-d{d}": Decode(67, 3, h, d, ragged(200, 69)) for h, d in alternating((*HEADS, 200))},
    **{f"decode-many-h24-d{d}": Decode(67, 3, 24, d, ragged(200, 69), ragged(70), scales="mixed") for d in DIMS},
    **{f"decode-many-k{k}-d{d}": Decode(233, 3, 64, d, Scope(k)) for k in (*TOPKS, 128) for d in DIMS},
    **{f"decode-many-short-d{d}": Decode(500, 2, 64, d, Scope(256, lengths="short")) for d in DIMS},
    **{
        f"decode-b{b}-skewed-d{d}": Decode(b, 2, 128, d, Scope(128, lengths="short"), Scope(2048, lengths="skewed"))
        for b, d in alternating((3, 40, 201, 256))
    },
    **{f"decode-b{b}-rising": Decode(b, 2, 128, 576, Scope(2048, tokens=8192), scores="rising") for b in (1, 37)},
    "decode-one-long-row": Decode(1, 1, 64, 576, Scope(16384, tokens=32768), invalid=False),
}

RAGGED = [0, 1, 2, 3, 63, 64, 65, 66, 67, 127, 128, 129, 5000, *range(17, 2000, 97)]
LEFTPADS = [length * (number % 6) // 4 - number % 3 for number, length in enumerate(RAGGED)]
padded = partial(Dense, RAGGED, leftpad=LEFTPADS)
LONG_SEQUENCES = (*SEQUENCES, (128, 128), (129, 127), (64, 512), (1000, 1000), (1, 777), (700, 300), (257, 1300))
DIM_PAIRS = ((128, 128), WIDE)
many = partial(Varlen, lengths=LONG_SEQUENCES, heads=6, kv_heads=2, margin=130)

_DECODES = {
    # FlashMLA's own head counts.
    **{
        f"dense-h{h}-kv{kv}-q{s_q}": Dense(RAGGED, s_q, h, kv, causal=s_q != 2 or h != 9)
        for h, kv, s_q in (
            (1, 1, 1), (3, 3, 2), (9, 3, 2), (63, 1, 4), (64, 8, 1), (64, 2, 4), (126, 2, 2), (128, 1, 1), (128, 1, 2),
        )
    },
    **{f"dense-page{p}": Dense(RAGGED, 2, page_size=p) for p in (1, 16, 61, 128, 576)},
    "dense-many-tokens": Dense(RAGGED, 150, 3),
    "dense-many-fp16": Dense(RAGGED, 4, 9, dtype=FP16),
    "dense-many-d512": Dense(RAGGED, 3, 3, head_dim=512),
    "dense-many-zero-scale": Dense(RAGGED, 2, scale=0.0),
    "dense-many-rising": Dense(RAGGED, 2, 64, scores="rising"),
    "dense-many-strided": Dense(RAGGED, 2, 6, 2, strides="strided"),
    "dense-many-invariant": Dense(RAGGED * 5, 2, 128, batch_invariant=True),
    "dense-many-short": Dense([0, 1, 64, 65, 150] * 60),
    **{f"dense-leftpad-page{p}": padded(2, page_size=p) for p in (1, 61, 64, 5000)},
    "dense-leftpad-kv-heads-d512": padded(3, 6, 2, head_dim=512),
    "dense-leftpad-invariant": padded(2, 128, batch_invariant=True),
    "dense-leftpad-batch-2101": Dense([0, 1, 70] * 700 + [100_000], leftpad=[0, 1, 7] * 700 + [33_333]),
    "dense-leftpad-rope-apart": padded(2, 128, 2, page_size=61, rope_apart=True),
    "dense-many-rope-apart-fp16": Dense(RAGGED, 4, 9, dtype=FP16, rope_apart=True),
    "dense-many-short-rope-apart": Dense([0, 1, 64, 65, 150] * 60, rope_apart=True),
    "dense-one-page-rope-apart": Dense([32771], heads=128, page_size=32771, unused_pages=0, rope_apart=True),
    "dense-rope-apart-past-4GiB": Dense(RAGGED, unused_pages=70_000, rope_apart=True),
    **{f"decode-b{b}-rope-apart": plain(b, 2, 128, 576, ragged(2048, 69), rope_apart=True) for b in (1, 67, 600)},
    **{
        f"dense-fp8-h{h}-kv{kv}-q{s_q}": DenseFp8(Dense(RAGGED, s_q, h, kv), as_vllm=True)
        for h, kv, s_q in ((16, 1, 1), (9, 1, 3), (128, 1, 2), (8, 2, 1), (3, 1, 150))
    },
    **{f"dense-fp8-page{p}": DenseFp8(Dense(RAGGED, page_size=p)) for p in (16, 192)},
    **{f"dense-fp8-{s}": DenseFp8(Dense(RAGGED, strides=s)) for s in ("strided", "unaligned")},
    "dense-fp8-h128-negative": DenseFp8(Dense(RAGGED, 2, 128, scale=-0.04, strides="strided")),
    "dense-fp8-h64-leftpad": DenseFp8(padded(2, 64)),
    "dense-fp8-h70-d512": DenseFp8(Dense(RAGGED, 1, 70, head_dim=512, page_size=5)),
    "dense-fp8-rising": DenseFp8(Dense(RAGGED, 2, scores="rising")),
    "dense-fp8-32-rows-large": DenseFp8(Dense([0, 1, 70, 3000] * 30, 2, scores="rising")),
    "dense-fp8-21-rows-large": DenseFp8(Dense([0, 1, 70, 3000] * 15, 3, 14, 2), as_vllm=True),
    "dense-fp8-zero-scale": DenseFp8(Dense(RAGGED, scale=0.0)),
    "dense-fp8-invariant": DenseFp8(Dense(RAGGED * 5, batch_invariant=True)),
    "dense-fp8-one-long-request": DenseFp8(Dense([131072])),
    "dense-fp8-batch-2101-skewed": DenseFp8(Dense([0, 1, 70] * 700 + [100_000])),
    "dense-fp8-past-2GiB": DenseFp8(Dense(RAGGED, unused_pages=60_000)),
    "dense-one-long-request": Dense([131072]),
    "dense-batch-2101-skewed": Dense([0, 1, 70] * 700 + [100_000]),
    "dense-cache-past-4GiB": Dense(RAGGED, unused_pages=60_000),
    "dense-full": Dense(range(4096, 12288, 64), 2, 128),
    **{f"decode-b{b}-bf16-cache": plain(b, 2, 128, d, ragged(2048, 69)) for b, d in alternating((3, 67, 600))},
    "decode-many-bf16-extra": plain(37, 1, 64, 576, ragged(130, 256), ragged(1024, 2), strides="strided"),
    "decode-bf16-cache-past-4GiB": plain(16, 2, 64, 576, Scope(512, tokens=4_000_000)),
    "decode-many-invariant": Decode(37, 2, 128, 576, ragged(2048), batch_invariant=True),
}  # fmt: skip

_VARLEN = {
    **{f"varlen-many-d{dims[0]}": many(dims=dims) for dims in DIM_PAIRS},
    **{f"varlen-many-not-causal-d{dims[0]}": many(dims=dims, causal=False) for dims in DIM_PAIRS},
    **{f"varlen-long-d{dims[0]}": Varlen([(4096, 4096)] * 2, 8, 4, dims) for dims in DIM_PAIRS},
    **{f"varlen-many-lse-loss-d{dims[0]}": many(dims=dims, lse_gradient=True) for dims in DIM_PAIRS},
    "varlen-many-fp16": many(dtype=FP16),
    "varlen-many-kvpacked": many(dims=WIDE, packing="kvpacked", strides="strided", lse_gradient=True),
    "varlen-many-zero-scale": many(scale=0.0),
    "varlen-many-large-scale": many(scale=3.0),
    "varlen-many-rising": many(scores="rising", gradients=False),
    "varlen-many-d256": many(dims=(256, 256)),
    "varlen-many-d200-fp16": many(dims=(200, 200), dtype=FP16, packing="kvpacked", lse_gradient=True),
    "varlen-many-short": Varlen([(n % 7, n % 11) for n in range(300)], 4, 4),
    **{f"varlen-many-d{key}-d{value}": many(dims=(key, value)) for key, value in ((24, 64), (72, 96), (160, 192))},
    "varlen-many-d99-d5": many(dims=(99, 5), strides="unaligned"),
    # Heads that share a tile, in a group that does not fill it, and in one that needs two.
    "varlen-packed-heads": Varlen([(n % 23, 9 * n) for n in range(70)], 14, 2, margin=2, lse_gradient=True),
    "varlen-packed-heads-g80": Varlen([(1, 300), (3, 2), (0, 5)], 80, 1, (64, 64)),
    # Enough short items for two programs on a multiprocessor.
    "varlen-crowded-d64": Varlen([(n * 7 % 300, n * 11 % 400) for n in range(40)], 12, 12, (64, 40), margin=1),
    "varlen-crowded-d128": Varlen([(n * 7 % 90, n * 11 % 100) for n in range(60)], 12, 12),
    "varlen-short": Varlen([(n % 17, n * 3 % 17) for n in range(100)], 6, 3, (80, 128), lse_gradient=True),
    "varlen-short-and-long": Varlen([*[(n % 40, n * 7 % 37) for n in range(300)], (200, 333)], 2, 2, margin=2),
    "varlen-short-d256": Varlen([(n % 33, 20) for n in range(90)], 4, 4, (256, 192), causal=False, scale=-0.1),
    "varlen-few-tiles-d64": Varlen([(1000, 1000), (900, 1030)], 6, 6, (64, 64), gradients=False),
    "varlen-crowded-packed": Varlen([*[(3, 9)] * 90, (300, 500), (0, 7), (7, 0)], 16, 8, (96, 128)),
    # Loops that are cut into parts, of which some are empty.
    "varlen-parts": Varlen([(3000, 3000), (5, 0), (200, 90), (1, 2500)], 3, 1, margin=3),
    "varlen-parts-few-queries": Varlen([(2, 9000), (9, 700), (1, 0)], 14, 2, causal=False),
    "varlen-parts-few-keys-d256": Varlen([(5000, 77)], 2, 1, (256, 256), causal=False),
}

_LIMITS = {
    "prefill-32768-tokens": Prefill(32768, 64, 576, 512, 32768),
    "prefill-70000-tokens": Prefill(70000, 16, 512, 128, 32768, lengths="ragged"),
    "prefill-out-past-4GiB": Prefill(33000, 128, 576, 64, one_query=True),
    "prefill-keys-past-4GiB": Prefill(64, 64, 576, 512, 4_000_000),
    "decode-batch-12000": Decode(12000, 1, 128, 576, ragged(512, tokens=65536)),
    "decode-batch-12000-two-tokens": Decode(12000, 2, 96, 512, Scope(64), ragged(64)),
    **{f"decode-cache-past-4GiB-d{d}": Decode(16, 2, 64, d, Scope(512, tokens=7_600_000)) for d in DIMS},
}

# The shapes that FlashMLA measures itself on.
_PERFORMANCE = {
    **{
        f"prefill-full-h{h}-d{d}-k{k}-kv{s_kv}": Prefill(4096, h, d, k, s_kv)
        for d, h, k, key_counts in (
            (576, 128, 2048, (8192, 32768, 65536, 98304, 131072)),
            (512, 64, 512, (8192, 32768, 49152, 65536)),
            (512, 128, 1024, (8192, 32768, 49152, 65536)),
        )
        for s_kv in key_counts
    },
    **{
        f"decode-full-b{b}-d576": Decode(b, 2, 128, 576, Scope(2048, 64, b * 32768), scale=576**-0.55)
        for b in (2, 64, 74, 128)
    },
    **{
        f"decode-full-b{b}-h{h}-d512-k128+{k}-page{page}": Decode(
            b, 2, h, 512, Scope(128, 256, b * 16384), Scope(k, page, b * 16384, lengths), scale=512**-0.55
        )
        for h, k, page, lengths in (
            (64, 512, 64, None),
            (128, 1024, 64, None),
            (64, 1024, 2, "ragged"),
            (128, 1024, 2, "ragged"),
        )
        for b in (2, 64, 74, 128, 148, 256)
    },
    **{
        f"decode-full-peak-h{h}-d{d}": Decode(148, 2, h, d, Scope(16384, 64, 148 * 32768), scale=d**-0.55)
        for h in (64, 128)
        for d in DIMS
    },
}

GPU_PARITY = _SCHEDULES | _DECODES | _VARLEN | _LIMITS | _PERFORMANCE | format_cases.GPU_PARITY

REPLAYED = [
    "prefill-many-h128-d512",
    "decode-b2",
    "decode-b2-ragged",
    "decode-b37-ragged",
    "decode-b133-ragged",
    "dense-h128-kv1-q2",
    "dense-fp8-h16-kv1-q1",
    "dense-h64-kv2-q4",
    "decode-b3-bf16-cache",
    "dense-leftpad-rope-apart",
    "decode-b67-rope-apart",
    "prefill-dq",
    "varlen-many-d192",
    "varlen-many-d200-fp16",
    "varlen-parts",
    "quantize-d512",
    "dequantize-d576",
    *format_cases.REPLAYED,
]

TRACED = [
    *("prefill-ragged-split", "prefill-dq", "decode-extra-ragged-d512", "decode-float8-cache", "dense-not-causal"),
    *("varlen-qkvpacked-fp16", "quantize-d512", "dequantize-d576", "append", "dense-rope-apart"),
    *("dense-fp8", "dense-into", "decode-into", "prefill-into-base-2"),
    *format_cases.TRACED,
]

PROBED = {
    # The sink's gradient has an element for each head, and a few cannot show how far the reference itself errs.
    "probe-prefill": trained(3, 16, 576, 70, s_kv=90, lengths="ragged"),
    "probe-sparse": Decode(3, 3, 3, 576, ragged(70, 3, tokens=90), ragged(9, 3, tokens=20)),
    "probe-sparse-d512": Decode(3, 1, 3, 512, Scope(70, tokens=200)),
    "probe-sparse-bf16": plain(3, 1, 3, 576, Scope(70, 3, tokens=90)),
    "probe-dense": Dense([70, 3, 9], s_q=3, heads=6, kv_heads=3, page_size=3),
    "probe-dense-rope-apart": Dense([7, 3], heads=2, page_size=3, leftpad=[4, 1], rope_apart=True),
    "probe-prefill-into": Into(Prefill(2, 2, 512, 9, s_kv=9)),
    "probe-dense-fp8": DenseFp8(Dense([70, 3], heads=2), as_vllm=True),
    "probe-dense-into": Into(Dense([7, 3], heads=2, page_size=3)),
    "probe-varlen": Varlen([(9, 20), (70, 70)], 6, 3),
    "probe-kvpacked": Varlen([(9, 20)], 2, 2, packing="kvpacked"),
    "probe-qkvpacked": Varlen([(20, 20)], 2, 2, packing="qkvpacked"),
    "probe-quantize": Quantize(3, 3, 512),
    "probe-dequantize": Dequantize(3, 3, 576),
    "probe-append": Append(),
}

UNPROBED = {
    "allocate_k_cache": "takes no tensor",
    "get_mla_metadata": "ignores its arguments, and launches nothing",
    "get_mla_metadata_dense_fp8": "reads only its tensor's length, and launches nothing",
    "get_mla_decoding_metadata": "reads only its tensor's length, and launches nothing",
}

CONTIGUOUS_ONLY = []

ACCEPTED = {
    "flash_mla_sparse_fwd": "kv:0 indices:2",
    "flash_mla_with_kvcache": "q:1 k_cache:0 k_cache:1 k_cache:2 indices:2 block_table:1"
    " extra_k_cache:0 extra_k_cache:1 extra_indices_in_kvcache:2",
    "flash_mla_with_kvcache_fp8": "q:1 q:2 k_cache:0 k_cache:1 block_table:1"
    " tile_scheduler_metadata:0 tile_scheduler_metadata:1 tile_scheduler_metadata:device"
    " num_splits:0 num_splits:device",
    "flash_attn_varlen_func": "q:0 v:2",
    "flash_attn_varlen_kvpacked_func": "q:0 kv:0 kv:1 kv:2",
    "flash_attn_varlen_qkvpacked_func": "qkv:0 qkv:1 qkv:2 cu_seqlens:0",
    "quantize_k_cache": "k:0 k:1 k:device",
    "dequantize_k_cache": "k_cache:0 k_cache:1 k_cache:device",
    "append_k_cache": "k_cache:0 k_cache:1",
}

BATCHED = {
    "prefill": lambda batch: trained(batch, 16, 512, 512, s_kv=9),
    "sparse": lambda batch: Decode(batch, 1, 16, 576, Scope(512, tokens=64)),
    "dense": lambda batch: Dense([2] * batch, page_size=2),
    "dense-fp8": lambda batch: DenseFp8(Dense([2] * batch), as_vllm=True),
    "varlen": lambda batch: Varlen([(1, 1)] * batch, dims=WIDE),
    "quantize": lambda batch: Quantize(batch, 1, 512),
    "dequantize": lambda batch: Dequantize(batch, 1, 576),
    "append": Append,
}

GROWING = {
    "dense-more-pages": lambda length: Dense([length, 9], page_size=1),
    "dense-fp8-more-pages": lambda length: DenseFp8(Dense([length, 9])),
    "dense-longer-page": lambda length: Dense([length - 1], page_size=length, unused_pages=0),
    "dense-rope-apart": lambda length: Dense([length - 1] * 2, page_size=length, leftpad=[0, 9], rope_apart=True),
    "sparse-rope-apart": lambda length: plain(
        2, 1, 16, 576, ragged(length, length, tokens=2 * length), rope_apart=True
    ),
    "sparse-more-pages": lambda length: Decode(2, 1, 16, 576, Scope(512, 1, tokens=length)),
    "sparse-longer-page": lambda length: Decode(2, 1, 16, 512, Scope(512, length, tokens=length)),
    "sparse-larger-topk": lambda length: plain(2, 1, 16, 576, Scope(length, 1, tokens=length)),
    "sparse-larger-extra-topk": lambda length: Decode(2, 1, 16, 512, Scope(128, tokens=64), ragged(length, tokens=64)),
    "prefill-more-keys": lambda length: Prefill(1, 16, 576, length, s_kv=length),
    "prefill-more-queries": lambda length: Prefill(length, 1, 576, 64, s_kv=9),
    "append-more-pages": lambda length: Append(blocks=length),
    "append-longer-page": lambda length: Append(head_dim=512, page_size=length),
    "append-more-tokens": Append,
    "prefill-gradients-more-keys": lambda length: trained(2, 16, 576, length, s_kv=length),
    "prefill-gradients-more-queries": lambda length: trained(length - 700, 1, 512, 64, s_kv=9),
    "varlen-longer": lambda length: Varlen([(length - 990, length), (9, 9)]),
    "varlen-more-sequences": lambda length: Varlen([(1, 1)] * (length - 990), 2, 2, WIDE, packing="qkvpacked"),
}
