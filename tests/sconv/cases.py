"""sconv's cases for the shared tests.

Prefill has one route for a tile inside a sequence and another for a tile that meets a boundary, so its lengths include
some longer than a tile and some shorter than a window.
"""

import torch

from dropin.suites.sconv.cases import (
    AcceptDrafts,
    Decode,
    DecodeMetadata,
    ExtendMetadata,
    GatherScatter,
    Prefill,
    SaveWindows,
    Update,
)
from dropin.suites.sconv.dense import Dense, Step

BF16, FP16, FP32, I32, I64 = torch.bfloat16, torch.float16, torch.float32, torch.int32, torch.int64

MIXED = (19, 0, 1, 2, 3)
SHORT = (0, 1, 1, 2, 2, 3, 4, 9)
# Between them, every width, dtype and layout. The channel counts are odd, or not a multiple of any block.
LAYERS = {
    "w2-fp16": {"width": 2, "dtype": FP16, "channels": 1},
    "w3-fp32-reversed": {"width": 3, "dtype": FP32, "channels": 13, "layout": "reversed"},
    "w4": {},
    "w5-sliced-int64": {"width": 5, "layout": "sliced", "index_dtype": I64},
    "w8-fp32": {"width": 8, "dtype": FP32, "channels": 40},
}
_MORE_LAYERS = {"w6-fp16": {"width": 6, "dtype": FP16, "channels": 7}, "w7": {"width": 7, "channels": 16}}

PARITY = {
    **{f"prefill-{name}": Prefill(MIXED, **layer) for name, layer in (LAYERS | _MORE_LAYERS).items()},
    **{f"decode-{name}": Decode(4, **layer) for name, layer in (LAYERS | _MORE_LAYERS).items()},
    **{f"update-{name}": Update(SHORT, **layer) for name, layer in LAYERS.items()},
    "prefill-silu-surplus": Prefill((5, 0, 2), surplus=9, activation="silu"),
    "prefill-swish-no-residual": Prefill((11,), activation="swish", residual=False, channels=301),
    "prefill-is-decode": Prefill((1,) * 8, is_decode=True),
    "prefill-no-tokens": Prefill((0, 0)),
    "prefill-no-sequences": Prefill(()),
    "prefill-no-channels": Prefill((3,), channels=0),
    "decode-silu-flat-mask": Decode(4, activation="silu", flat_mask=True, channels=301),
    "decode-swish-no-residual": Decode(2, activation="swish", residual=False),
    "decode-tracking": Decode(8, tracked_rows=8, layout="sliced", index_dtype=I64),
    "decode-short-tracking": Decode(7, tracked_rows=4, channels=528),
    "decode-empty": Decode(0),
    "update-two-blocks": Update((1, 2), channels=1100),
    "update-empty": Update(()),
    "windows": SaveWindows(4, 4),
    "windows-flat-spare-drafts": SaveWindows(2, 2, spare_drafts=1, flat=True, width=8, dtype=FP32, layout="sliced"),
    "windows-scattered": SaveWindows(6, 2, scattered=True, layout="sliced"),
    "windows-no-rows": SaveWindows(0, 4),
    "windows-no-drafts": SaveWindows(2, 0),
    "windows-no-history": SaveWindows(2, 2, width=1),
    "gather": GatherScatter(8),
    "gather-uint8-reversed": GatherScatter(4, tokens=250, row_dtype=torch.uint8, width=6, layout="reversed"),
    "gather-empty": GatherScatter(0),
    "accept-flat": AcceptDrafts(8, 4, flat=True),
    "accept-tracking": AcceptDrafts(16, 4, tracking=True),
    "accept-tracking-w8-reversed": AcceptDrafts(8, 2, tracking=True, width=8, layout="reversed", index_dtype=I64),
    "accept-empty": AcceptDrafts(0, 4, flat=True),
    "decode-metadata": DecodeMetadata(300),
    "decode-metadata-empty": DecodeMetadata(0),
    **{f"extend-metadata-mode{mode}": ExtendMetadata((*MIXED, 0, 600), mode, surplus=5) for mode in (0, 1, 2)},
    "extend-metadata-mode3": ExtendMetadata((3,) * 100, 3, surplus=7, layout="sliced"),
    "extend-metadata-no-drafts": ExtendMetadata((0,) * 3, 3, surplus=2),
    "extend-metadata-many": ExtendMetadata((0, 0, 1) * 700, 2, surplus=1, index_dtype=I64, layout="sliced"),
    "extend-metadata-empty": ExtendMetadata((), 1),
    "dense": Dense(2, 40, 37),
    "dense-silu-bias-bf16": Dense(1, 70, 9, 3, BF16, bias=True, activation="silu"),
    "dense-tokens-last-dilated": Dense(1, 5, 140, 2, FP16, FP32, channels_last=False, dilation=3),
    "dense-packed": Dense(2, 16, 20, 5, packed=True, activation="swish", dilation=2),
    "dense-shorter-than-window": Dense(1, 16, 2, 8, bias=True),
    "dense-empty": Dense(2, 16, 0, bias=True),
    "dense-states": Dense(2, 20, 35, bias=True, activation="silu", history_dtype=FP32, final_states=True),
    "dense-states-dilated": Dense(
        1, 5, 4, 4, BF16, channels_last=False, dilation=3, history_dtype=BF16, final_states=True
    ),
    "dense-wider-history": Dense(1, 16, 3, 2, FP16, history_dtype=FP32),
    "dense-states-no-tokens": Dense(1, 16, 0, history_dtype=FP32, final_states=True),
    "dense-final-states-padded": Dense(2, 16, 2, 5, final_states=True),
    "dense-lengths": Dense(2, 16, 10, 3, lengths=(4, 0, 1, 5, 10)),
    "dense-lengths-bf16": Dense(2, 16, 10, 3, BF16, lengths=(4, 0, 1, 5, 10)),
    "dense-lengths-after-cache": Dense(2, 16, 9, lengths=(2, 3, 5), differentiated=False),
    "step": Step(2, 130, 1),
    "step-many-tokens": Step(1, 16, 11, 3, BF16, bias=True, activation="silu", kept=2, channels_last=False),
    "step-long-state": Step(1, 16, 2, 8, FP16, FP32, kept=10, state_dtype=BF16),
    "step-ring": Step(4, 16, 2, kept=5, ring=True),
    "step-indexed": Step(3, 16, 1, 3, BF16, bias=True, indexed=True),
    "step-ring-overrun": Step(3, 16, 9, 4, FP16, activation="silu", kept=3, state_dtype=FP32, ring=True, indexed=True),
    "step-no-tokens": Step(1, 16, 0),
}

_RAGGED = (2200, 0, 1, 2, 3, 4, 5, 15, 16, 17, 31, 32, 33, 777, 0, 64, 1000)
_WIDE = {name: layer | {"channels": 1024 + layer.get("channels", 0)} for name, layer in (LAYERS | _MORE_LAYERS).items()}

GPU_PARITY = {
    **{f"full-prefill-{name}": Prefill(_RAGGED, surplus=21, **layer) for name, layer in _WIDE.items()},
    **{f"full-short-{name}": Prefill(SHORT * 9 + (200,), **layer) for name, layer in _WIDE.items()},
    **{f"full-decode-{name}": Decode(301, tracked_rows=290, **layer) for name, layer in _WIDE.items()},
    **{f"full-prefill-d{d}": Prefill(_RAGGED, channels=d, activation="silu") for d in (128, 1000, 1002, 2048, 6144)},
    "full-prefill-d6143": Prefill((700, 1, 0, 333), surplus=5, channels=6143, activation="silu"),
    "full-prefill-d1537": Prefill((3000, 130), channels=1537, width=2, dtype=torch.float16, layout="sliced"),
    **{f"full-decode-b{b}-d{d}": Decode(b, channels=d) for b in (1, 17, 64, 257) for d in (128, 6144)},
    **{f"full-decode-d{d}": Decode(17, tracked_rows=9, channels=d) for d in (1000, 1001, 1002)},
    "full-verify": Prefill((4,) * 300, channels=6144),
    "full-update": Update(_RAGGED + SHORT * 30, channels=6144),
    "full-update-odd": Update(SHORT * 30, channels=1001, width=8),
    "full-windows": SaveWindows(130, 5, channels=2048),
    "full-windows-scattered": SaveWindows(130, 5, scattered=True, channels=2048),
    "full-gather": GatherScatter(200, channels=2048, row_dtype=torch.int16),
    "full-accept": AcceptDrafts(300, 5, tracking=True, channels=2048),
    "full-accept-odd": AcceptDrafts(300, 3, tracking=True, channels=333, width=7),
    "full-decode-metadata": DecodeMetadata(70_000),
    "full-extend-metadata": ExtendMetadata(_RAGGED * 8, 2, surplus=1000),
    "full-extend-metadata-many": ExtendMetadata(SHORT * 9000, 1, surplus=3),
    "full-verify-metadata": ExtendMetadata((5,) * 3000, 3, surplus=9),
    "full-dense": Dense(3, 1024, 700),
    "full-dense-packed-bf16": Dense(3, 1000, 700, 4, BF16, bias=True, activation="silu", packed=True),
    "full-dense-tokens-last": Dense(3, 200, 1024, 7, FP16, channels_last=False, dilation=5),
    "full-dense-states": Dense(
        3, 1000, 700, 4, BF16, bias=True, activation="silu", history_dtype=BF16, final_states=True
    ),
    "full-dense-states-tokens-last": Dense(3, 200, 300, 7, FP16, channels_last=False, dilation=30, history_dtype=FP32),
    "full-dense-lengths": Dense(1, 1024, sum(_RAGGED), activation="silu", lengths=_RAGGED),
    "full-step": Step(64, 6144, 1),
    "full-step-indexed": Step(64, 1024, 1, 4, BF16, bias=True, indexed=True),
    "full-step-ring": Step(64, 1000, 3, 4, BF16, kept=5, ring=True, indexed=True),
    "full-step-many-tokens": Step(64, 1000, 3, 6, BF16, kept=9),
}

REPLAYED = [
    "full-prefill-w4",
    "full-decode-w4",
    "full-update",
    "full-windows",
    "full-gather",
    "full-accept",
    "full-decode-metadata",
    "full-extend-metadata",
    "full-dense",
    "full-dense-states",
    "full-dense-lengths",
    "full-step",
    "full-step-ring",
]

# tests/sconv/test_api.py also traces the other functions, with dynamic sizes.
TRACED = [
    *("decode-metadata", "extend-metadata-mode2", "prefill-is-decode", "update-w4", "decode-tracking"),
    *("windows", "gather", "accept-tracking", "dense-silu-bias-bf16", "step"),
    # Compiled, the gradient arrives in another layout, which changes the last bits of float32 sums.
    *("dense-states-dilated", "dense-lengths-bf16", "step-ring-overrun"),
]

# One tile for small calls, and one for large ones.
SWEPT_VARIANTS = {"convolve_packed": 2}

PROBED = {
    "probe-decode-metadata": DecodeMetadata(5),
    "probe-extend-metadata": ExtendMetadata(MIXED, 2),
    "probe-prefill": Prefill(MIXED),
    "probe-update": Update(SHORT),
    "probe-decode": Decode(8, tracked_rows=8),
    "probe-windows": SaveWindows(4, 3, scattered=True),
    "probe-gather": GatherScatter(8),
    "probe-accept": AcceptDrafts(8, 3, tracking=True),
    "probe-dense": Dense(3, 16, 9, 3, BF16, bias=True, packed=True),
    "probe-dense-states": Dense(3, 16, 9, 3, BF16, history_dtype=BF16, final_states=True),
    "probe-step": Step(3, 16, 3, 4, BF16, bias=True),
    "probe-step-ring": Step(3, 16, 1, ring=True, indexed=True),
}

UNPROBED = dict.fromkeys(
    ("precompute_helion_decode_metadata", "precompute_helion_extend_metadata"), "plain torch, with no launch of ours"
)

CONTIGUOUS_ONLY = {"fused_decode_sconv_metadata"}

ACCEPTED = {
    "fused_decode_sconv_metadata": "cache_indices:device",
    "fused_extend_sconv_metadata": "cache_indices:0 his_src:0",
    "causal_conv1d": "sconv_cache:0",
    "update_sconv_cache": "x:0 sconv_cache:0 sconv_cache:1",
    "fused_causal_conv1d_update_decode": "sconv_cache:0 track_mask:0 track_indices:0",
    "save_intermediate_conv_windows": "sconv_cache:0 cache_indices:0 intermediate_out:0 out_rows:0",
    "fused_gather_scatter_to_sconv_cache": "hidden_states:0 sconv_cache:0",
    "fused_draft_extend_sconv_cache": "sconv_cache:0 sconv_cache:1",
    "causal_conv1d_fn": "hidden_states:2 weight:1",
    "causal_conv1d_update": "hidden_states:2 conv_state:0 conv_state:2 weight:1",
}

BATCHED = {
    "decode-metadata": DecodeMetadata,
    "extend-metadata": lambda batch: ExtendMetadata((3,) * batch, 2),
    "prefill": lambda batch: Prefill((4,) * batch, channels=1024),
    "update": lambda batch: Update((2,) * batch),
    "decode": lambda batch: Decode(batch, tracked_rows=batch),
    "windows": lambda batch: SaveWindows(batch, 2),
    "gather-scatter": GatherScatter,
    "accept": lambda batch: AcceptDrafts(batch, 2, tracking=True),
    "dense": lambda batch: Dense(batch, 16, 16, 2),
    "step": lambda batch: Step(batch, 16, 1),
}

# A slot never grows. What changes from step to step is the batch, or the count of tokens.
_SERVED = {"channels": 16, "slots": 2400}
GROWING = {
    "decode-metadata": DecodeMetadata,
    "extend-metadata": lambda size: ExtendMetadata((size,) * (size % 5 + 1), 2),
    "verify-metadata": lambda size: ExtendMetadata((4,) * size, 3),
    "prefill": lambda size: Prefill((size,) * (size % 5 + 1), **_SERVED),
    "update": lambda size: Update((size,) * (size % 5 + 1), **_SERVED),
    "decode": lambda size: Decode(size, tracked_rows=size - 3, **_SERVED),
    "windows": lambda size: SaveWindows(size, 2, flat=True, **_SERVED),
    "gather-scatter": lambda size: GatherScatter(size, 2 * size, **_SERVED),
    "accept": lambda size: AcceptDrafts(size, 2, tracking=True, flat=True, **_SERVED),
    "dense": lambda size: Dense(size % 5 + 1, 16, size, packed=True),
    "dense-states": lambda size: Dense(size % 5 + 1, 16, size, history_dtype=FP32, differentiated=False),
    "dense-tokens-last": lambda size: Dense(2, 16, size, channels_last=False, differentiated=False),
    "step": lambda size: Step(size, 16, 1),
    "step-ring": lambda size: Step(size, 16, 1, ring=True, indexed=True),
}

STACK_BUDGETS = {}


def compiled_calls(kernel, path):
    # Or the fused extend metadata would decline these CPU tensors. Compilation has a process of its own.
    kernel._runtime.INTERPRETED = True
    cases = [
        DecodeMetadata(4),
        ExtendMetadata(MIXED, 2),
        Prefill(MIXED, channels=1024),
        Prefill((4096,), channels=1025),
        Prefill((1, 1), width=2, is_decode=True),
        Update(SHORT),
        Decode(4, tracked_rows=4, activation="silu"),
        SaveWindows(2, 2, scattered=True),
        GatherScatter(2),
        AcceptDrafts(2, 2, tracking=True),
        Dense(1, 16, 16, 2, activation="silu", packed=True),
        Dense(1, 16, 16, 2, BF16, history_dtype=FP32),
        Step(1, 16, 1),
        Step(1, 16, 1, 2, ring=True, indexed=True),
    ]
    return [case.build(kernel) for case in cases]


def swept_calls(kernel):
    for batch in (1, 2, 16, 67, 512):
        for case in (DecodeMetadata(batch), ExtendMetadata((3,) * batch, 2), Decode(batch, channels=1024)):
            yield case.build(kernel)
        yield Prefill((16,) * batch if batch < 100 else (batch,) * 8, channels=1024).build(kernel)
