"""nvfp4's cases for the shared tests. Scale padding always holds NaN."""

import math
import re

import torch

from dropin.suites.nvfp4.cases import Dequantize, Interleave, Linear, Product, Quantize, RowSplit

from ..harness.sass import sass_of
from . import expert_cases

F16, F32, E4M3 = torch.float16, torch.float32, torch.float8_e4m3fn
LAYOUTS = {"128x4": 0, "8x4": 1, "linear": 2}

PARITY = {
    "mm": Product(19, 130, 320),
    "mm-smallest": Product(1, 1, 16),
    "mm-one-column": Product(3, 1, 64),
    "mm-k464": Product(5, 70, 464),
    "mm-k96": Product(17, 33, 96, F16),
    "mm-splits": Product(2, 48, 1600),
    "mm-splits-out": Product(3, 37, 1024, F16, out_gap=3),
    "mm-many-rows": Product(300, 144, 192),
    "mm-many-rows-k80": Product(257, 131, 80, F16),
    "mm-8x4": Product(43, 64, 128, small_tiles=True),
    "mm-8x4-k48": Product(9, 16, 48, small_tiles=True),
    "mm-no-alpha": Product(16, 128, 256, alpha=None),
    "mm-half-alpha": Product(4, 32, 64, alpha_dtype=F16),
    "mm-out": Product(70, 48, 64, out_gap=16),
    "mm-subnormal-scales": Product(8, 32, 256, F16, "subnormal", alpha=1e3),
    "mm-sums-beyond-fp16": Product(8, 32, 1024, F16, "largest", alpha=1e-7),
    "mm-any-scales": Product(8, 32, 256, scales="any"),
    "mm-strided": Product(6, 32, 128, gap=16),
    "mm-unaligned": Product(6, 32, 128, gap=3),
    "mm-invariant": Product(3, 48, 1024, invariant=True),
    "linear": Linear(19, 130, 320),
    "linear-fp16": Linear(5, 64, 128, F16, alpha="each", bias=F16),
    "linear-k464": Linear(5, 70, 464, bias=F32),
    "linear-bare": Linear(1, 16, 64, alpha="none", bias=None),
    "linear-splits": Linear(2, 300, 1088, alpha="each"),
    "linear-many-rows": Linear(260, 144, 128, alpha="each"),
    "linear-subnormal-scales": Linear(8, 32, 256, scales="subnormal", bias=None),
    "linear-largest-scales": Linear(8, 32, 256, scales="largest"),
    "linear-unaligned": Linear(6, 32, 128, gap=3),
    "linear-quantized-input": Linear(9, 48, 192, quantize_input=True),
    "linear-number": Linear(3, 48, 128, alpha="number"),
    "linear-numbers-splits": Linear(3, 48, 1024, alpha="number", quantize_input=True),
    "linear-batch-gradients": Linear(3, 48, 64, alpha="number", differentiated=True, batch=2, gap=16),
    "linear-fp32": Linear(5, 70, 128, F32, alpha="each"),
    "linear-fp32-k80": Linear(23, 33, 80, F32, alpha="number", bias=None, gap=3),
    "linear-fp32-gradients": Linear(3, 48, 64, F32, bias=F32, differentiated=True, batch=2),
    # Inductor sums the bias's gradient in its own order, which would show in float32.
    "linear-fp32-x-gradients": Linear(3, 48, 64, F32, bias=torch.bfloat16, differentiated=True, batch=2),
    "linear-fp32-quantized-input": Linear(9, 48, 64, F32, bias=F32, quantize_input=True),
    "linear-gradients": Linear(9, 48, 192, alpha="each", differentiated=True),
    "linear-quantized-input-gradients": Linear(9, 48, 80, quantize_input=True, differentiated=True),
    **{f"quantize-{name}": Quantize((131, 592), layout=layout) for name, layout in LAYOUTS.items()},
    **{f"quantize-inverted-{name}": Quantize((9, 48), F16, n, global_scale="inverted") for name, n in LAYOUTS.items()},
    "quantize-smallest": Quantize((1, 16)),
    "quantize-vector": Quantize((64,), layout=1),
    "quantize-batch": Quantize((2, 3, 5, 32), layout=1),
    "quantize-ties": Quantize((32, 512), layout=2, values="ties", global_scale=1.0),
    "quantize-any-bf16": Quantize((32, 512), layout=2, values="bits", global_scale=2.0**-110),
    "quantize-any-fp16": Quantize((32, 512), F16, 2, "bits", global_scale=0.07),
    "quantize-any-e4m3": Quantize((32, 512), E4M3, 2, "bits", global_scale=6.0),
    "quantize-e4m3": Quantize((32, 512), E4M3, 2, "bits", global_scale=448.0),
    "quantize-e4m3-row-scales": Quantize((9, 64), E4M3, global_scale="rows"),
    "quantize-e4m3-inverted": Quantize((9, 64), E4M3, global_scale="inverted"),
    "quantize-e4m3-per-token": Quantize((9, 64), E4M3, global_scale="per-token"),
    "quantize-fp32": Quantize((32, 512), F32, 2),
    "quantize-saturated": Quantize((16, 256), layout=1, global_scale=1e5),
    "quantize-half-global-scale": Quantize((16, 256), F16, 1, global_scale="half"),
    "quantize-row-scales": Quantize((3, 7, 256), layout=1, global_scale="rows"),
    "quantize-per-token": Quantize((11, 2064), layout=1, global_scale="per-token"),
    "quantize-four-mae": Quantize((32, 512), layout=2, measure="MAE"),
    "quantize-four-mse-any-bf16": Quantize((32, 512), layout=2, values="bits", global_scale=0.07, measure="MSE"),
    "quantize-four-out-scale": Quantize((9, 64), global_scale="per-token", measure="MSE", out_scale=True),
    **{f"quantize-{s}": Quantize((12, 80), layout=1, strides=s) for s in ("transposed", "unaligned", "columns")},
    **{f"dequantize-{name}": Dequantize(131, 272, layout) for name, layout in LAYOUTS.items()},
    "dequantize-row-factors": Dequantize(20, 64, factors=20, gap=3),
    "dequantize-no-factor": Dequantize(1, 16, factors=0),
    "interleave": Interleave((131, 29)),
    "interleave-batch": Interleave((3, 5, 4)),
    "interleave-out": Interleave((2, 5, 3), given_out=True),
    **expert_cases.PARITY,
}

# There are more jobs than programs at 40,000 columns. test_hopper.py has each tile of the Hopper path.
_ROWS = (1, 16, 50, 100, 256, 700)

# For each form of its kernel for few rows, with a part of a tile and of a span.
_FEW_ROWS = (
    *((1, 4100, 14400, torch.bfloat16), (8, 6000, 4160, F16), (4, 28672, 4096, torch.bfloat16)),
    *((3, 13000, 3696, torch.bfloat16), (27, 1500, 1552, F16)),
)

GPU_PARITY = {
    **{f"mm-m{rows}-wide": Product(rows, 40000, 832) for rows in _ROWS},
    **{f"mm-m{rows}-deep": Product(rows, 1000, 7168) for rows in _ROWS},
    **{f"linear-m{rows}-wide": Linear(rows, 40000, 832, alpha="each") for rows in _ROWS},
    **{f"linear-m{rows}-deep": Linear(rows, 1024, 7168, scales="any") for rows in (3, 200)},
    **{f"linear-m{m}-n{n}-k{k}": Linear(m, n, k, dtype, scales="any") for m, n, k, dtype in _FEW_ROWS},
    "linear-fp32-chunked": Linear(2500, 20000, 128, F32, alpha="each"),
    "linear-fp16-large": Linear(3000, 5120, 1536, F16, bias=F16),
    "mm-odd-columns": Product(300, 50257, 768, F16),
    "mm-k3696": Product(1500, 4096, 3696),
    "mm-minimax": Product(14859, 5376, 7168),
    "mm-exchanged": Product(23001, 1528, 1120, F16),
    "linear-exchanged": Linear(23001, 1528, 128, F32, bias=None, quantize_input=True),
    "mm-wan-chunked": Product(75600, 5120, 13824, small_tiles=True),
    "mm-long-and-tall": Product(2700, 1001, 4112, F16, out_gap=3),
    "linear-long-and-tall": Linear(2700, 520, 4096, alpha="each"),
    "mm-large-weights": Product(300, 28672, 8192),
    "mm-output-past-4gib": Product(75600, 28672, 256),
    "quantize-large": Quantize((4099, 5120)),
    "quantize-large-ties": Quantize((2048, 2048), F16, values="ties", global_scale=1.0),
    "quantize-large-fp32": Quantize((4096, 4096), F32, 1, global_scale="rows"),
    "quantize-large-any-bf16": Quantize((2048, 2048), values="bits", global_scale=1e30),
    "quantize-large-four-mae": Quantize((4099, 5120), measure="MAE"),
    "quantize-large-four-mse": Quantize((4099, 5120), F16, global_scale="inverted", measure="MSE"),
    "mm-invariant-large": Product(700, 1000, 7168, invariant=True),
    "dequantize-large": Dequantize(4099, 5120),
    **expert_cases.GPU_PARITY,
}

REPLAYED = [
    *("mm-m16-wide", "mm-m16-deep", "mm-m700-wide", "mm-out", "linear-m3-deep", "linear-quantized-input"),
    *("linear-m1-n4100-k14400", "linear-long-and-tall"),
    *("quantize-128x4", "quantize-per-token", "dequantize-8x4", "interleave", "linear-fp32"),
    "quantize-four-out-scale",
    *expert_cases.REPLAYED,
]

TRACED = [
    *("mm-half-alpha", "mm-out", "linear-fp16", "linear-gradients", "quantize-transposed", "quantize-per-token"),
    *("quantize-inverted-8x4", "dequantize-row-factors", "interleave-batch", "linear-batch-gradients"),
    *("linear-fp32-x-gradients", "quantize-four-out-scale", "interleave-out"),
    *expert_cases.TRACED,
]

PROBED = {
    "probe-mm": Product(5, 48, 128, out_gap=16),
    "probe-mm-many-rows": Product(300, 48, 128),
    "probe-linear": Linear(5, 48, 128, alpha="each", differentiated=True),
    "probe-linear-fp32": Linear(5, 48, 64, F32),
    "probe-quantize": Quantize((3, 7, 256), layout=1, global_scale="rows"),
    "probe-quantize-per-token": Quantize((7, 256), layout=1, global_scale="per-token", out_scale=True),
    "probe-quantize-inverted": Quantize((9, 48), global_scale="inverted"),
    "probe-dequantize": Dequantize(20, 64, 2, factors=20),
    "probe-interleave": Interleave((3, 5, 4)),
    "probe-interleave-alias": Interleave((5, 4), "nvfp4_block_scale_interleave"),
    "probe-wrapper": RowSplit("_mm_fp4", Product(5, 48, 128)),
    "probe-row-split": RowSplit("_mm_fp4_row_split", Product(5, 48, 128)),
    "probe-chunked": RowSplit("_mm_fp4_chunked", Product(133, 48, 128)),
    **expert_cases.PROBED,
}

UNPROBED = {
    "_mm_fp4_row_chunks": "returns views, and launches nothing",
    "_register_ops_once": "takes no tensor",
    "gemm": "takes a record, and hands it to linear_fp4",
    "pack": "hands a contiguous matrix to nvfp4_quantize",
    "share_input": "takes no tensor",
    "swizzled_sf_shape": "takes no tensor",
}

CONTIGUOUS_ONLY = []

ACCEPTED = {
    "mm_fp4": "a:0 b:1 a_descale:rank alpha:rank alpha:device",
    "linear_fp4": "x:0 scales:rank alpha:rank alpha:device",
    "nvfp4_quantize": "a:0 a:device a_global_sf:rank a_global_sf:device out_scale:rank out_scale:device",
    "fp4_quantize": "input:0 input:device global_scale:rank global_scale:device",
    "e2m1_and_ufp8sf_scale_to_float": "ufp8_scale_tensor:rank global_scale_tensor:rank global_scale_tensor:device",
    "block_scale_interleave": "unswizzled_sf:0 unswizzled_sf:1 unswizzled_sf:2 unswizzled_sf:device",
    "nvfp4_block_scale_interleave": "unswizzled_sf:0 unswizzled_sf:1 unswizzled_sf:device",
    "_mm_fp4": "a:0 b:1 a_scale:rank alpha:rank alpha:device",
    "_mm_fp4_row_split": "a:0 b:1 a_scale:rank alpha:rank alpha:device",
    "_mm_fp4_chunked": "a:0 b:1 alpha:rank alpha:device",
}

BATCHED = {
    "mm": lambda batch: Product(batch, 5120, 1024),
    "linear": lambda batch: Linear(batch, 40000, 1024, quantize_input=True),
    "linear-fp32": lambda batch: Linear(batch, 256, 1024, F32),
    "quantize": lambda batch: Quantize((batch, 64), layout=2, global_scale="per-token"),
    "dequantize": lambda batch: Dequantize(batch, 64, factors=batch),
    "interleave": lambda batch: Interleave((batch, 4)),
    **expert_cases.BATCHED,
}

GROWING = {
    "linear-decode": lambda length: Linear(1, 256, 1024, alpha="each", batch=length - 999),
    "linear-prefill": lambda length: Linear(length, 5120, 1024, quantize_input=True),
    "linear-fp32": lambda length: Linear(length - 999, 256, 1024, F32),
    "mm": lambda length: Product(length - 999, 256, 1024, out_gap=0),
    "quantize": lambda length: Quantize((length, 64), global_scale="per-token"),
    **expert_cases.GROWING,
}

# The product may keep a few of its results' addresses and factors in memory, outside its loop.
SPILL_BUDGETS = {
    "arrange_span": (0, 0),
    "add_partials": (0, 0),
    "multiply_tiles": (10, 17),
    "gather_tokens": (0, 0),
    "multiply_groups": (12, 12),
}

STACK_BUDGETS = {"multiply_few_rows": (16, 0), "multiply_warp_tile": (32, 0)}


def compiled_calls(kernel, path):
    if path == "hopper":
        cases = [Product(16, 128, 1024), Product(16, 5120, 8192), Linear(256, 16896, 272), Linear(64, 128, 1024, F16)]
        cases += [Linear(320, 16896, 1024), Linear(1, 20000, 256)]
    elif path == "ampere":
        cases = [Product(16, 40000, 2048), Linear(256, 40000, 272), Linear(1, 256, 1024), Product(2700, 64, 4096)]
    elif path == "blackwell":
        cases = [Product(128, 128, 512)]
    else:
        cases = [
            Linear(64, 64, 1024),
            Linear(16, 64, 1024, F32, alpha="number"),
            Product(19, 130, 320),
            Product(300, 128, 256),
            Quantize((8, 64), global_scale="per-token"),
        ]
        cases += [Interleave((8, 4))]
        # The choice of 4 is plain arithmetic, so one target of each vendor stands for the rest.
        if kernel._runtime.device.describe_device(None).arch in ("sm_90", "gfx942"):
            cases += [Quantize((8, 64), global_scale="per-token", measure="MSE", out_scale=True)]
    return [case.build(kernel) for case in cases + expert_cases.COMPILED.get(path, [])]


def _check_addresses(ptx):
    """Our PTX finds descriptors by how Triton numbers parameters."""
    named, descriptors = re.findall(r"mov.b64 map, (\w+);", ptx), re.findall(r"\.b8 (\w+)\[128\]", ptx)
    assert set(named) == set(descriptors)


def _check_order_of_buffers(binary):
    """Triton before 3.9 cannot give PTX a buffer's address, so the kernel assumes an order of falling size."""
    kinds = re.findall(r"ttg.local_alloc.*-> !ttg.memdesc<([\dx]+)x[a-z]+(\d+)", binary.asm["ttgir"])
    sizes = [math.prod(map(int, shape.split("x"))) * int(bits) // 8 for shape, bits in kinds]
    starts = [sum(size for size in sizes if size > own) for own in sizes]
    placed = {0, *map(int, re.findall(r"@global_smem, i\d+ (\d+)", binary.asm["llir"]))}
    # Only PTX may name the activations' buffer. It then lies in the gap, if there is no room for it anywhere else.
    if binary.name == "multiply_groups" and binary.metadata.shared < sum(sizes) + sizes[2]:
        assert set(starts) - placed <= {starts[2]}, (sizes, sorted(placed))
        placed.add(starts[2])
    assert {*starts[:3]} <= placed and (len(sizes) == 3 or max(placed) >= sum(sizes)), (sizes, sorted(placed))


def check_binary(binary):
    if binary.name in ("multiply_tiles", "multiply_groups"):
        sass = sass_of(binary)
        # When ptxas gives up on overlapping products, it waits for each one, and says so only in its log.
        assert "WARPGROUP.DEPBAR.LE gsb0, 0x1" in sass
        _check_addresses(binary.asm["ptx"])
        _check_order_of_buffers(binary)
    if binary.name in ("multiply_warp_tile", "multiply_warp_group"):
        # What ptxas makes of a copy with a hint and a uniform part in its address. It is an illegal instruction.
        assert "desc[UR1]" not in sass_of(binary)
        _check_order_of_buffers(binary)
    if binary.name == "multiply_scaled_tile":
        assert re.search(r"mma\S*mxf4nvf4\S*block_scale", binary.asm["ptx"])


# One for each height of tile that the sweep reaches.
SWEPT_VARIANTS = {"multiply_tile": 2, "multiply_few_rows": 2}


def swept_calls(kernel):
    for rows in (1, 2, 16, 33, 48, 64):
        yield Linear(rows, 64, 1024).build(kernel)
