"""Each repair to Triton's interpreter, against torch."""

import pytest
import torch
import triton
import triton.language as tl

from dropin.parity import compare_exactly


@pytest.fixture(autouse=True)
def _in_the_interpreter(device):
    if device != "cpu":
        pytest.skip("the interpreter is not in use")
    torch.manual_seed(0)


@triton.jit
def convert(source, destination, COUNT: tl.constexpr):
    offsets = tl.arange(0, COUNT)
    tl.store(destination + offsets, tl.load(source + offsets).to(destination.dtype.element_ty))


def converted(values, dtype):
    result = torch.empty_like(values, dtype=dtype)
    convert[(1,)](values, result, len(values))
    return result


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_narrowing_rounds_to_nearest_even(dtype):
    values = torch.cat([torch.tensor([1.97, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-4]), torch.randn(252)])
    compare_exactly("narrowed", converted(values, dtype).float(), values.to(dtype).float())


def test_narrowing_to_e4m3_saturates():
    assert converted(torch.tensor([1e6, -1e6]), torch.float8_e4m3fn).tolist() == [448, -448]


def test_every_e4m3_code_widens():
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    compare_exactly("widened", converted(codes, torch.float32), codes.float())


def test_integers_convert_to_bfloat16():
    values = torch.arange(-512, 512, dtype=torch.int32)
    compare_exactly("converted", converted(values, torch.bfloat16), values.bfloat16())


@triton.jit
def bfloat16_arithmetic(a, b, products, elementwise):
    offsets = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x, y = tl.load(a + offsets), tl.load(b + offsets)
    tl.store(products + offsets, tl.dot(x, y))
    tl.store(elementwise + offsets, tl.where(x < y, x * y, x + tl.full((16, 16), 0.3, tl.bfloat16)))


def test_bfloat16_dots_arithmetic_and_constants():
    a, b = torch.randn(2, 16, 16).bfloat16()
    products, elementwise = torch.empty(16, 16), torch.empty_like(a)
    bfloat16_arithmetic[(1,)](a, b, products, elementwise)
    torch.testing.assert_close(products, a.float() @ b.float())
    compare_exactly("elementwise", elementwise, torch.where(a < b, a * b, a + torch.tensor(0.3).bfloat16()))


@triton.jit
def count_to(bound, result):
    total = 0
    for _ in range(tl.load(bound)):
        total += 1
    tl.store(result, total)


def test_loops_take_run_time_bounds():
    result = torch.zeros(1, dtype=torch.int32)
    count_to[(1,)](torch.tensor([5], dtype=torch.int32), result)
    assert result.item() == 5


@triton.jit
def copy_if(source, destination, flag):
    offsets = tl.arange(0, 4)
    tl.store(destination + offsets, tl.load(source + offsets, (offsets < 3) & (tl.load(flag) > 0.0), 0.0))


@pytest.mark.parametrize(("flag", "expected"), [(2.0, [1, 1, 1, 0]), (0.0, [0, 0, 0, 0])])
def test_scalar_comparisons_broadcast_into_masks(flag, expected):
    result = torch.empty(4)
    copy_if[(1,)](torch.ones(4), result, torch.tensor([flag]))
    assert result.tolist() == expected
