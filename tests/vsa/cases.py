"""vsa's cases for the shared tests. Attention is judged with its gradients.

The attention kernels are compiled for each dtype, head size, output dtype and alignment. To keep those few, most
cases are bfloat16 with 128 channels or float16 with 64.
"""

import itertools
import re
from functools import partial

import torch

from dropin.suites.vsa.cases import MapToIndex, Packed, Pool, Raster, Segment, Sparse, TopK, Video

from ..harness.sass import sass_of

FP16, FP32 = torch.float16, torch.float32
SMALL = {"dtype": FP16, "dim": 64}

# Partial blocks are packed in chunks of 16 rows.
EDGES = (64, 0, 1, 15, 16, 17, 48, 63)
FEW = (64, 17, 64)

sparse = partial(Sparse, sizes=FEW, query_blocks=1, density=1.0)
video = partial(Video, sizes=FEW, q_sizes=(64, 33), topk=2)

SEGMENTS = (
    Segment(queries=70, keys=90, q_sizes=(50, 64), sizes=(17, 64, 64, 5)),  # the blocks overrun the sequence
    Segment(queries=0, keys=0, q_sizes=(), sizes=()),
    Segment(queries=30, keys=40, q_sizes=(21,), sizes=(1, 0, 30)),  # the last tokens belong to no block
)
SHORT = (Segment(20, 30, (64,), (10, 64)), Segment(5, 9, (64,), (9,)))

PARITY = {
    "pool": Pool((64, 1, 17, 0), heads=1),
    "pool-fp16-d64-e128-strided": Pool((5,), block=128, batch=2, strides="strided", **SMALL),
    "pool-fp32-d130-e5-unaligned": Pool((5, 3), block=5, heads=1, dim=130, dtype=FP32, strides="unaligned"),
    "pool-e256-columns": Pool((256, 200), block=256, heads=1, strides="columns"),
    "topk": TopK((1, 1, 1, 100), 20),
    "topk-fp16-strided": TopK((2, 2, 3, 33), 7, "ties", FP16, "strided"),
    "topk-fp32-unaligned": TopK((1, 2, 3, 33), 7, "special", FP32, "unaligned"),
    "topk-columns": TopK((1, 2, 3, 33), 32, "ties", strides="columns"),
    "sparse-edge-sizes": Sparse(EDGES, 3),
    "sparse-one-map-for-the-batch": Sparse((64, 17), 2, batch=2, selection="one-map", differentiated=()),
    "sparse-indices-int64": Sparse(FEW, 3, selection=torch.int64, differentiated=()),
    "sparse-no-real-keys": sparse(sizes=(0,)),
    "sparse-x16": sparse(scores="x16", query_blocks=2),
    "sparse-rising": sparse(scores="rising", sizes=(64, 64, 64, 17)),
    "sparse-zero-gradients": sparse(sizes=(64,), query_blocks=3, zero_gradients=True),
    "sparse-lse-loss": Sparse((64, 17), 3, zero_gradients=True, lse_loss=True),
    "sparse-expanded": sparse(sizes=(48,), heads=2, expanded=True),
    "sparse-columns": sparse(sizes=(48,), strides="columns"),
    "sparse-unaligned-d40": sparse(sizes=(64, 17), dim=40, strides="unaligned"),
    "sparse-e128-bshd-fp16-d64": sparse(sizes=(100,), block=128, bshd=True, **SMALL),
    "sparse-e256": sparse(sizes=(65,), block=256),
    "packed": Packed(SEGMENTS, heads=1, spare_tokens=3),
    "packed-full-query-blocks": Packed(SHORT[:1], query_sizes=False, strides="strided", **SMALL),
    "video": video(),
    "video-inference": video(sizes=(64, 17), q_sizes=(33,), topk=1, differentiated=(), block_size=4, batch=2),
    "video-self": video(sizes=(64, 17), q_sizes=None, topk=1, block_size=(4, 4, 4), differentiated=()),
    "video-no-gate": video(sizes=(64, 17), q_sizes=(1, 64), gate="none", block_size=(4, 4, 4), topk=5),
    "video-fp32-gate": video(sizes=(64, 17), q_sizes=(64,), gate="float32"),
    "video-number-gate": video(sizes=(64, 17), q_sizes=(33,), topk=1, gate=-1.7),
    "video-coarse-only": video(topk=0, gate_gradient=False, strides="strided", **SMALL),
    "video-e128-bshd-fp16-d64": Video((70, 3), (90,), 1, (2, 8, 8), block=128, bshd=True, heads=2, **SMALL),
    "video-smallest": video(sizes=(17,), q_sizes=(33,), topk=1),
    "raster": Raster((3, 4, 7), 0.5),
    "raster-smallest": Raster((2, 3, 3), 0.5),
    "raster-number-gate": Raster((1, 2, 5), 0.5, gate=0.3),
    "raster-inference": Raster((1, 3, 2), 0.5, gate=0.5, differentiated=(), strides="columns", batch=2),
}

_MIXED = tuple(EDGES[n * n % 11 % 8] if n % 3 else 64 for n in range(37))
_REAL = tuple(max(size, 1) for size in _MIXED)
_LONG = _MIXED * 10


def _scaled(sizes, block):
    """Sizes that end in each tile of a larger block."""
    return tuple(size + 64 * (n % (block // 64)) for n, size in enumerate(sizes))


many = partial(Sparse, sizes=_MIXED, query_blocks=21, batch=2, heads=3)
many_videos = partial(Video, sizes=_REAL, q_sizes=_REAL[:21], topk=9, batch=2, heads=3)
_SEGMENTS = (*SEGMENTS, Segment(700, 1000, _REAL[:21], _MIXED), Segment(64, 0, (64,), (64,)))

GPU_PARITY = {
    "pool-many": Pool(_REAL, batch=2, heads=4),
    "topk-many": TopK((2, 5, 301, 1440), 144),
    "topk-many-long": TopK((1, 2, 70, 20011), 2000),
    "sparse-nothing-selected": sparse(density=0.0),
    "sparse-many": many(),
    "sparse-many-one-map": many(selection="one-map"),
    "sparse-many-fp16-d64": many(**SMALL),
    "sparse-many-fp16": many(dtype=FP16),
    "sparse-many-d64": many(dim=64),
    "sparse-many-d72": many(dim=72, zero_gradients=True),
    "sparse-many-d20-strided": many(dim=20, strides="strided"),
    "sparse-many-rising-d64": many(scores="rising", dim=64),
    "sparse-many-full-blocks": many(sizes=(64,) * 37),
    "sparse-many-partial-blocks": many(sizes=(1, 15, 16, 17, 48, 63) * 6),
    "sparse-many-few-selected": many(density=0.06),
    "sparse-many-indices": many(selection=torch.int64),
    "sparse-many-x4": many(scores="x4"),
    "sparse-many-x16": many(scores="x16"),
    "sparse-many-x16-fp16-d64": many(scores="x16", **SMALL),
    "sparse-many-rising": many(scores="rising"),
    "sparse-many-rising-fp16-d64": many(scores="rising", **SMALL),
    "sparse-many-zero-gradients": many(zero_gradients=True),
    "sparse-many-lse-loss": many(zero_gradients=True, lse_loss=True),
    "sparse-many-lse-loss-indices-fp16-d64": many(selection=torch.int64, lse_loss=True, **SMALL),
    "sparse-many-lse-loss-e256-bshd": many(
        sizes=_scaled(_MIXED[:11], 256), block=256, query_blocks=5, bshd=True, zero_gradients=True, lse_loss=True
    ),
    "sparse-many-strided": many(strides="strided"),
    "sparse-many-expanded": many(expanded=True),
    "sparse-unaligned": sparse(strides="unaligned", heads=2),
    "sparse-long-rows": Sparse(_LONG, 5, density=0.9),
    "sparse-long-rows-rising": Sparse(_LONG, 5, density=0.9, scores="rising"),
    "sparse-long-columns": Sparse(EDGES, 370, density=0.9, zero_gradients=True),
    "sparse-many-e128": many(sizes=_scaled(_MIXED[:19], 128), block=128, query_blocks=9, zero_gradients=True),
    "sparse-many-e256-bshd": many(sizes=_scaled(_MIXED[:11], 256), block=256, query_blocks=5, bshd=True),
    "packed-many": Packed(_SEGMENTS, heads=3, spare_tokens=5),
    "packed-e128": Packed([Segment(300, 200, (128, 100, 128), (65, 128, 9))] * 2, block=128),
    "video-many": many_videos(),
    "video-many-narrow": many_videos(sizes=(1, 16, 17, 31, 32, 33, 64) * 3, q_sizes=(1, 15, 16, 17, 64) * 4),
    "video-many-narrow-d96": many_videos(sizes=(1, 16, 17, 31, 33, 64) * 3, q_sizes=(1, 16, 17, 64) * 4, dim=96),
    "video-many-inference": many_videos(differentiated=()),
    "video-many-no-gate-bshd": many_videos(gate="none", bshd=True),
    "video-many-zero-gate": many_videos(gate=0),
    "video-many-number-gate-bshd": many_videos(gate=-1.7, bshd=True),
    "video-many-fp32-gate": many_videos(gate="float32"),
    "video-many-fp32-gate-d64": many_videos(gate="float32", dim=64),
    "video-many-fp16-d64-strided": many_videos(gate_gradient=False, strides="strided", **SMALL),
    "video-many-e128": Video(_scaled(_REAL[:19], 128), _scaled(_REAL[:9], 128), 5, 128, block=128, heads=3),
    "video-many-e256-bshd": Video(
        _scaled(_REAL[:11], 256), _scaled(_REAL[:5], 256), 4, (4, 8, 8), block=256, heads=3, bshd=True
    ),
    "raster-many": Raster((9, 14, 13), 0.8, batch=2, heads=2, strides="strided"),
    "raster-many-bshd": Raster((9, 14, 13), 0.8, batch=2, heads=3, bshd=True),
    "raster-many-number-gate": Raster((9, 14, 13), 0.8, gate=0.3, heads=3),
    "raster-e128-no-gate": Raster((5, 14, 17), 0.7, (2, 8, 8), gate="none", heads=2),
}

REPLAYED = [
    *("pool-many", "topk-many", "sparse-many", "sparse-many-indices", "packed-many"),
    *("video-many", "video-many-narrow", "raster-many"),
]

TRACED = [
    *("pool", "topk-columns", "sparse-columns", "packed-full-query-blocks"),
    *("video-inference", "video-smallest", "raster-inference", "raster-smallest"),
]

PROBED = {
    "probe-pool": Pool(FEW, batch=3, heads=3),
    "probe-topk": TopK((3, 3, 3, 33), 7),
    "probe-map": MapToIndex((3, 3, 3, 33)),
    "probe-sparse": sparse(sizes=(17, 64), query_blocks=2, density=0.8, heads=3),
    "probe-indices": Sparse(FEW, 3, batch=3, selection=torch.int32, differentiated=()),
    "probe-e128-bshd": sparse(sizes=(100,), block=128, bshd=True, differentiated=()),
    "probe-e128": sparse(sizes=(100,), block=128, differentiated=(), **SMALL),
    "probe-e256-bshd": sparse(sizes=(65,), block=256, bshd=True, differentiated=(), **SMALL),
    "probe-e256": sparse(sizes=(65,), block=256, differentiated=()),
    "probe-packed": Packed(SHORT, heads=3),
    "probe-video": video(sizes=(64, 17), q_sizes=(33,), topk=1, batch=3),
    "probe-video-bshd": video(sizes=(64, 17), q_sizes=(33,), topk=1, heads=3, bshd=True),
    "probe-video-self": video(sizes=(17,), q_sizes=None, topk=1, block_size=4, heads=2, differentiated=()),
    "probe-raster": Raster((1, 4, 7), 0.5, heads=3),
    "probe-raster-bshd": Raster((1, 2, 3), 0.5, heads=3, bshd=True, differentiated=()),
}

UNPROBED = {
    "block_sparse_attn_triton": "another name of block_sparse_attn_from_indices",
    "get_non_pad_index": "launches nothing",
    **dict.fromkeys(
        (
            "_canonicalize_device",
            "build_vsa_metadata",
            "construct_variable_block_sizes",
            "get_reverse_tile_partition_indices",
            "get_tile_partition_indices",
        ),
        "takes no tensor",
    ),
}
CONTIGUOUS_ONLY = ()
GROWING = {}

_SIZES = "variable_block_sizes:device"
ACCEPTED = {
    "fused_block_mean": f"x:0 x:1 x:3 x:device {_SIZES}",
    "_map_to_index": "block_map:0 block_map:1 block_map:2 block_map:3 block_map:dtype block_map:device",
    "fused_topk_mask": "scores:0 scores:1 scores:2 scores:3 scores:device",
    **{
        f"block_sparse_attn{form}": f"block_map:dtype {_SIZES}"
        for form in ("", "_128", "_128_bshd", "_256", "_256_bshd")
    },
    "block_sparse_attn_from_indices": f"q2k_idx:3 {_SIZES}",
    "block_sparse_attn_varlen": "q:0 cu_seqlens_q:device cu_seqlens_kv:device",
    **{f"video_sparse_attn{form}": f"{_SIZES} q_{_SIZES}" for form in ("", "_bshd")},
    "video_sparse_self_attn": _SIZES,
}

BATCHED = {
    "video": lambda batch: video(batch=batch, sizes=(64,), q_sizes=(64,), topk=1, dim=64),
    "topk": lambda batch: TopK((batch, 1, 3, 5), 2),
}


def compiled_calls(kernel, path):
    cases = [
        video(),
        sparse(lse_loss=True),
        Raster((2, 3, 9), 0.5),
        *[sparse(dim=100, differentiated=())] * (path == "hopper"),
        video(**SMALL) if path == "hopper" else TopK((1, 1, 2, 3), 2),
    ]
    return [case.build(kernel) for case in cases]


def check_binary(binary):
    """ptxas can put the weights in the registers of a program's own tile, which the next step still needs."""
    if "wgmma" not in binary.asm.get("ptx", ""):
        return
    # Only the products that take the weights have a transposed right side.
    products = re.findall(r"HGMMA\S+ R\d+, (?:(R\d+), )?gdesc\[\w+\](\.tnspB)?", sass_of(binary))
    runs = [{left for left, _ in run} - {""} for _, run in itertools.groupby(products, key=lambda each: each[1])]
    assert len(runs) >= 2
    for own, weights in itertools.pairwise(runs):
        assert not own & weights, (binary.name, own & weights)


# On later Tritons, attention spills most at a head size that needs padding.
SPILL_BUDGETS = {"copy_tiles": (0, 0), "attend_tile": (0, 103), "query_gradient": (2, 16), "key_gradients": (14, 27)}
STACK_BUDGETS: dict[str, tuple[int, int]] = {}

# Top-k is compiled for whether its rows are aligned, which follows from their length.
SWEPT_VARIANTS = {"select_in_registers": 2}


def swept_calls(kernel):
    for batch, queries, keys, topk in ((1, 1, 3, 1), (2, 16, 16, 16), (3, 5, 33, 7)):
        yield video(batch=batch, q_sizes=(64,) * queries, sizes=(64,) * keys, topk=topk).build(kernel)
