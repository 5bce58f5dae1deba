"""FlashInfer's newer keywords, and which refusals send a call to FlashInfer itself."""

from types import SimpleNamespace

import pytest
import torch

from dropin.parity import compare_exactly
from dropin.paths import watching_launches
from dropin.suites.nvfp4.cases import Dequantize, Interleave, Product, Quantize, RowSplit
from dropin.suites.nvfp4.inputs import random_scales, tile_scales

from .test_bad_input import DECODE, FLAGGED, MM, QUANTIZE

TILING = Interleave((4, 4), given_out=True)


def recipe(**fields):
    return SimpleNamespace(**{"e4m3_max": 448, "err_mode": 0, "err_use_fast_math": False} | fields)


UNSUPPORTED = [
    (MM, "block_size", 32),
    (MM, "use_nvfp4", False),
    (MM, "backend", "trtllm"),
    (MM, "alpha", lambda alpha: alpha.repeat(5)),
    (MM, "a_descale", lambda scales: scales.repeat(1, 2)),
    (RowSplit("_mm_fp4", MM), "backend", "trtllm"),
    (RowSplit("_mm_fp4", MM), "enable_pdl", True),
    (QUANTIZE, "do_shuffle", True),
    (QUANTIZE, "sf_vec_size", 32),
    (QUANTIZE, "expanded_idx_to_permuted_idx", torch.arange(5)),
    (QUANTIZE, "nvfp4_4over6", recipe(e4m3_max=256)),
    (FLAGGED, "nvfp4_4over6", recipe(err_use_fast_math=True)),
    (FLAGGED, "sf_use_ue8m0", True),
    (FLAGGED, "global_scale", None),
    (DECODE, "ufp8_type", 0),
    (TILING, "unswizzled_sf", torch.Tensor.bfloat16),
]
BAD = [
    (MM, "block_size", 8),
    (MM, "backend", None),
    (MM, "alpha", lambda alpha: alpha.repeat(3)),
    (MM, "a_descale", lambda scales: scales[:5]),
    (QUANTIZE, "out_scale", 2.0),
    (Quantize((5, 64), global_scale="per-token", out_scale=True), "out_scale", lambda scale: scale.repeat(5)),
    (QUANTIZE, "nvfp4_4over6", True),
    (QUANTIZE, "nvfp4_4over6", recipe(err_mode="max")),
    (TILING, "out", lambda out: out[1:]),
    (TILING, "out", lambda out: out.repeat(2)[::2]),
    (TILING, "out", torch.Tensor.int),
]


@pytest.mark.parametrize(
    ("case", "name", "new", "is_unsupported"), [*((*row, True) for row in UNSUPPORTED), *((*row, False) for row in BAD)]
)
def test_only_what_flashinfer_may_take_is_unsupported(nvfp4, draw, case, name, new, is_unsupported):
    problem, launched = draw(case), []
    value = new(problem.arguments[name]) if callable(new) else new
    with watching_launches(launched.append), pytest.raises((TypeError, ValueError), match=name) as raised:
        getattr(nvfp4, problem.function)(**problem.arguments | {name: value})
    assert isinstance(raised.value, NotImplementedError) == is_unsupported and not launched


def test_a_batch_invariant_quantiser_is_the_usual_one(nvfp4, draw):
    problem = draw(Quantize((3, 32), global_scale="inverted"))
    invariant = problem.call(nvfp4, global_scale=None, backend="auto", batch_invariant=True)
    assert all(map(torch.equal, invariant, problem.call(nvfp4, global_scale=1.0)))


def test_interleaving_returns_out(nvfp4, draw):
    given = draw(TILING).arguments
    assert nvfp4.block_scale_interleave(**given) is given["out"]


def test_a_batch_invariant_product_ignores_the_other_rows(nvfp4, draw, device):
    rows, columns, depth = (700, 1000, 7168) if device == "cuda" else (70, 16, 1024)
    problem = draw(Product(rows, columns, depth, invariant=True))
    with torch.device(device):
        codes, scales = problem.arguments["a"], random_scales(rows, depth, "usual")
        parts = [slice(None), slice(67, 68), *([slice(5, 45), slice(99, 400)] if device == "cuda" else [])]
        calls = [{"a": codes[part], "a_descale": tile_scales(scales[part])} for part in parts]
    launches = []
    with watching_launches(launches.append):
        products = [problem.call(nvfp4, **call)[0] for call in calls]
    for part, product in zip(parts, products, strict=True):
        compare_exactly("product", product, products[0][part])
    tiles = {(x.arguments["ROWS"], x.arguments["DEPTH"]) for x in launches if x.name == "multiply_tile"}
    assert len(tiles) == 1 and "add_splits" not in {launch.name for launch in launches}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "on_cpu", ["e2m1_tensor ufp8_scale_tensor global_scale_tensor", "e2m1_tensor", "ufp8_scale_tensor"]
)
def test_decoding_takes_tensors_on_the_cpu(nvfp4, draw, on_cpu):
    problem = draw(Dequantize(131, 272))
    problem.arguments["ufp8_scale_tensor"] = problem.arguments["ufp8_scale_tensor"].T
    [expected] = problem.call(nvfp4)
    [values] = problem.call(nvfp4, **{name: problem.arguments[name].cpu() for name in on_cpu.split()})
    assert values.is_cpu == ("e2m1_tensor" in on_cpu)
    compare_exactly("values", values.cuda(), expected)


@pytest.mark.gpu
def test_quantising_on_the_cpu_is_unsupported(nvfp4):
    with pytest.raises(NotImplementedError, match=r"must be on a GPU .* got cpu"):
        nvfp4.nvfp4_quantize(torch.ones(1, 16, device="cpu"), 1.0)
