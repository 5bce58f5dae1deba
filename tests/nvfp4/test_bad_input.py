"""Each error names the argument and its value, and comes before any launch."""

import inspect
import math

import pytest
import torch

from dropin.paths import watching_launches
from dropin.suites.nvfp4.cases import Dequantize, Interleave, Linear, Product, Quantize, RowSplit

MM, LINEAR, DECODE = Product(5, 32, 64), Linear(5, 32, 64), Dequantize(5, 64)
QUANTIZE, FLAGGED = Quantize((5, 64)), Quantize((5, 64), global_scale="inverted")

# A function gets the good value of its argument.
FAULTS = [
    (MM, {"a": lambda a: a[None]}, r"a must have shape \[M, K / 2\], got \[1, 5, 32\]"),
    (MM, {"b": lambda b: b[:16]}, r"b must have shape \[32, N\], got \[16, 32\]"),
    (MM, {"a": lambda a: a[:, :12], "b": lambda b: b[:12]}, "a must have a multiple of 16.*got 24"),
    (MM, {"a": torch.Tensor.half}, "a must be torch.uint8.*got torch.float16"),
    (MM, {"b": lambda b: b.to("meta")}, "b must be on.*got meta"),
    (MM, {"a_descale": torch.Tensor.float}, "a_descale must be.*got torch.float32"),
    (MM, {"a_descale": lambda s: s[:5]}, r"a_descale must hold \[128, 4\] scales in layout_128x4, got shape \[5, 4\]"),
    (MM, {"a_descale": lambda s: s.repeat(1, 2)}, r"a_descale must hold \[128, 4\].*got shape \[128, 8\]"),
    (MM, {"b_descale": lambda s: s.repeat(1, 2)[:, ::2]}, r"b_descale must be contiguous.*got strides \(256, 2\)"),
    (MM, {"b_descale": lambda s: s.to("meta")}, "b_descale must be on.*got meta"),
    (MM, {"alpha": lambda alpha: alpha.repeat(32)}, r"alpha must have one element, got shape \[32\]"),
    (MM, {"alpha": torch.Tensor.int}, "alpha must be.*got torch.int32"),
    (MM, {"out_dtype": torch.float32}, "out_dtype must be.*got torch.float32"),
    (MM, {"out": torch.empty(5, 32, dtype=torch.float16)}, "out must be torch.bfloat16, got torch.float16"),
    (MM, {"out": torch.empty(5, 31, dtype=torch.bfloat16)}, r"out must have shape \[5, 32\], got \[5, 31\]"),
    (MM, {"b_descale": torch.Tensor.contiguous}, r"b_descale of shape \[4, 128\] is a transposed copy"),
    (MM, {"b_descale": lambda s: s.T[None].mT}, r"b_descale must be contiguous"),
    (MM, {"block_size": 32}, "block_size must be 16, got 32"),
    (MM, {"use_nvfp4": False}, "use_nvfp4 must be True, got False"),
    (MM, {"backend": "trtllm"}, "backend must be.*got 'trtllm': its shuffled"),
    (MM, {"backend": "marlin"}, "backend must be.*got 'marlin'"),
    (LINEAR, {"x": torch.Tensor.double}, "x must be.*got torch.float64"),
    (LINEAR, {"x": lambda x: x[:, :32]}, r"codes must have shape \[N, 16\], got \[32, 32\]"),
    (LINEAR, {"scales": lambda s: s[:32]}, r"scales must hold \[128, 4\].*got shape \[32, 4\]"),
    (LINEAR, {"bias": lambda bias: bias[1:]}, r"bias must have shape \[32\], got \[31\]"),
    (LINEAR, {"alpha": lambda alpha: alpha.repeat(5)}, r"alpha must have 1 or 32 elements, got shape \[5\]"),
    (LINEAR, {"input_global_scale": torch.ones(5)}, r"input_global_scale must have one element, got shape \[5\]"),
    (QUANTIZE, {"a": lambda a: a[:, :24]}, "a must have a multiple of 16.*got 24"),
    (QUANTIZE, {"a": lambda a: a.T.contiguous().T}, "a, which is column-major, must have a multiple of 16.*got 5"),
    (QUANTIZE, {"a": torch.Tensor.int}, "a must be.*got torch.int32"),
    (QUANTIZE, {"a_global_sf": torch.ones(4)}, r"a_global_sf must have 1 or 5 elements, got shape \[4\]"),
    (Linear(1, 1, 4096), {"x": lambda x: x[:, :2048], "codes": lambda c: c[:, :1024]}, r"got shape \[128, 256\]"),
    (LINEAR, {"input_global_scale": 0}, "input_global_scale must be positive, got 0"),
    (QUANTIZE, {"a_global_sf": float("nan")}, "a_global_sf must be finite, got nan"),
    (DECODE, {"is_sf_swizzled_layout": False}, r"\[5, 4\] scales in layout_linear, got shape \[128, 4\]"),
    (QUANTIZE, {"a_global_sf": 1e-50}, "a_global_sf must be positive in float32, got 1e-50"),
    (QUANTIZE, {"sfLayout": torch.zeros(2)}, r"sfLayout must be.*got tensor\(\[0., 0.\]\)"),
    (QUANTIZE, {"sfLayout": 3}, "sfLayout must be.*got 3"),
    (QUANTIZE, {"do_shuffle": True}, "do_shuffle must be False, got True"),
    (QUANTIZE, {"sf_vec_size": 32}, "sf_vec_size must be 16, got 32"),
    (QUANTIZE, {"backend": "trtllm"}, "backend must be.*got 'trtllm'"),
    (QUANTIZE, {"expanded_idx_to_permuted_idx": torch.arange(5)}, "expanded_idx_to_permuted_idx must be None"),
    (FLAGGED, {"global_scale": None}, "global_scale is required.*got None"),
    (FLAGGED, {"sf_use_ue8m0": True}, "sf_use_ue8m0 must be False, got True"),
    (FLAGGED, {"is_sf_swizzled_layout": False, "is_sf_8x4_layout": True}, "is_sf_8x4_layout is True.*got False"),
    (DECODE, {"ufp8_type": 0}, "ufp8_type must be 1, got 0"),
    (DECODE, {"sf_vec_size": 32}, "sf_vec_size must be 16, got 32"),
    (DECODE, {"ufp8_scale_tensor": lambda s: s[:8]}, r"ufp8_scale_tensor must hold.*got shape \[8, 4\]"),
    (Interleave((4, 4)), {"unswizzled_sf": torch.Tensor.flatten}, r"unswizzled_sf must have shape.*got \[16\]"),
]


@pytest.mark.parametrize(("case", "changes", "message"), FAULTS, ids=range(len(FAULTS)))
def test_refused(nvfp4, draw, case, changes, message):
    problem, launched = draw(case), []
    changed = {name: new(problem.arguments[name]) if callable(new) else new for name, new in changes.items()}
    with watching_launches(launched.append), pytest.raises(ValueError, match=message):
        problem.call(nvfp4, **changed)
    assert not launched


WRAPPERS = [RowSplit(function, MM) for function in ("_mm_fp4", "_mm_fp4_chunked", "_mm_fp4_row_split")]
SCALES = [
    *((case, "alpha") for case in (MM, LINEAR, *WRAPPERS)),
    (LINEAR, "input_global_scale"),
    (QUANTIZE, "a_global_sf"),
    (FLAGGED, "global_scale"),
    (DECODE, "global_scale_tensor"),
]


@pytest.mark.parametrize(("case", "name"), SCALES, ids=range(len(SCALES)))
def test_a_scale_must_be_finite_even_after_one_that_was(nvfp4, draw, case, name):
    problem, launched = draw(case), []
    problem.call(nvfp4, **{name: 2.0})
    for scale in (math.nan, math.inf, -math.inf, 1e39):
        with watching_launches(launched.append), pytest.raises(ValueError, match=f"^{name} must be finite") as error:
            problem.call(nvfp4, **{name: scale})
        assert str(error.value).endswith(f"got {scale}") and not launched


@pytest.mark.parametrize("case", [MM, QUANTIZE, FLAGGED, DECODE, *WRAPPERS], ids=range(7))
def test_a_tensor_of_many_elements_is_no_flag(nvfp4, draw, device, case):
    problem, launched = draw(case), []
    parameters = inspect.signature(getattr(nvfp4, problem.function)).parameters.values()
    flags = {parameter.name for parameter in parameters if parameter.annotation in (bool, bool | None)}
    flags |= {name for name, value in problem.arguments.items() if isinstance(value, bool)}
    assert flags
    for name in flags:
        message = rf"^{name} must be True or False, got a Tensor of shape \[3\]"
        with watching_launches(launched.append), pytest.raises(TypeError, match=message):
            problem.call(nvfp4, **{name: torch.ones(3, dtype=torch.bool, device=device)})
    assert not launched


def test_a_tensor_of_one_element_is_a_flag(nvfp4, draw):
    problem = draw(Product(9, 16, 64, small_tiles=True))
    assert torch.equal(*problem.call(nvfp4, use_8x4_sf_layout=torch.tensor(True)), *problem.call(nvfp4))


def test_out_with_overlapping_rows(nvfp4, draw, device):
    with pytest.raises(ValueError, match=r"out must not have overlapping rows, got strides \(0, 1\)"):
        draw(MM).call(nvfp4, out=torch.empty(1, 32, dtype=torch.bfloat16, device=device).expand(5, 32))


def test_overwriting_a_saved_tensor_is_noticed(nvfp4, draw, device):
    out = torch.zeros(5, 32, dtype=torch.bfloat16, device=device)
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    draw(MM).call(nvfp4, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_not_a_tensor(nvfp4, draw):
    with pytest.raises(TypeError, match="b_descale must be a tensor, got NoneType"):
        draw(MM).call(nvfp4, b_descale=None)


def test_layers_that_cannot_be_quantised(nvfp4):
    with pytest.raises(ValueError, match=r"linear.weight must have a multiple of 16.*got 24"):
        nvfp4.NVFP4Linear.from_linear(torch.nn.Linear(24, 8))
    with pytest.raises(TypeError, match=r"linear must be an nn.Linear, got Embedding"):
        nvfp4.NVFP4Linear.from_linear(torch.nn.Embedding(8, 16))
