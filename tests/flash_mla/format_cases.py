"""The cases of the formats that came after V32 and V4, which `cases` adds to its own."""

from dataclasses import replace

from dropin.suites.flash_mla.caches import Append, Dequantize, Quantize
from dropin.suites.flash_mla.cases import Decode, Scope

HEAD_DIMS = dict.fromkeys(("V41_INTERLEAVED", "V41_SPLIT", "V41_FP4_INTERLEAVED", "V41_FP4_SPLIT", "V32_NO_ROPE"), 512)
HEAD_DIMS["NVFP4"] = 576
MIXED = ("V41_INTERLEAVED+V41_FP4_INTERLEAVED", "V41_SPLIT+V41_FP4_SPLIT")


def decode(formats, batch, s_q, heads, main, extra=None, scales="mixed", **options):
    """`formats` names one for both caches, or "main+extra"."""
    first, *_, last = formats.split("+") * 2
    main, extra = replace(main, kv_format=first), extra and replace(extra, kv_format=last)
    return Decode(batch, s_q, heads, HEAD_DIMS[first], main, extra, scales=scales, **options)


def ragged(topk, page_size=64, **options):
    return Scope(topk, page_size, lengths="ragged", **options)


def small(page_size, **options):
    return Scope(20, page_size, tokens=30, **options)


PARITY = {
    **{f"decode-{name}": decode(name, 2, 1, 3, small(5)) for name in HEAD_DIMS},
    **{f"decode-{pair}": decode(pair, 2, 1, 3, small(5), small(2)) for pair in MIXED},
    "decode-V32_NO_ROPE-unaligned": decode("V32_NO_ROPE", 1, 1, 3, small(5, misalignment=1)),
    **{f"quantize-{name}": Quantize(3, 19, d, "strided", name) for name, d in HEAD_DIMS.items()},
    **{f"dequantize-{name}": Dequantize(3, 19, d, 1, name) for name, d in HEAD_DIMS.items()},
    "append-V41_FP4_SPLIT": Append(3, 512, kv_format="V41_FP4_SPLIT"),
}

GPU_PARITY = {
    **{f"decode-{name}-many": decode(name, 233, 2, 65, Scope(200, 53)) for name in HEAD_DIMS},
    **{
        f"decode-{name}-b37": decode(name, 37, 2, 128, ragged(130, 256), ragged(1024, 2))
        for name in (*HEAD_DIMS, *MIXED)
    },
    **{f"decode-{pair}-many": decode(pair, 600, 2, 64, ragged(130, 53), ragged(200, 69)) for pair in MIXED},
    "decode-NVFP4-short": decode("NVFP4", 700, 2, 64, Scope(256, lengths="short")),
    **{f"decode-{MIXED[0]}-k{k}+{x}": decode(MIXED[0], 9, 1, 64, Scope(k), Scope(x)) for k, x in ((0, 65), (65, 0))},
    **{
        f"decode-{name}-unit-2^{power}": decode(name, 233, 1, 64, Scope(130), unit=2.0**power)
        for name in ("V41_SPLIT", "V32_NO_ROPE")
        for power in (-60, 60)
    },
    f"decode-{MIXED[1]}-past-4GiB": decode(MIXED[1], 600, 2, 64, Scope(64), Scope(128, tokens=15_000_000)),
}

REPLAYED = [f"decode-{MIXED[0]}-b37", "decode-NVFP4-b37"]
TRACED = [f"decode-{MIXED[1]}", "quantize-V41_FP4_SPLIT", "dequantize-V41_SPLIT", "append-V41_FP4_SPLIT"]

# Between them these hold every branch that the formats added to each path's code.
COMPILED = {
    "portable": [
        decode(MIXED[1], 1, 1, 64, small(5), small(2)),
        Append(1, kv_format="NVFP4"),
        Dequantize(1, 2, 576, 0, "NVFP4"),
    ],
    "hopper": [decode(MIXED[1], 1, 1, 64, Scope(2048), ragged(64)), decode("NVFP4", 1, 1, 64, Scope(64))],
}
