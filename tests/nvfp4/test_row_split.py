"""FastVideo's wrapper and its policy."""

from unittest import mock

import pytest
import torch

from dropin.problem import judge
from dropin.suites.nvfp4.cases import Product

VARIABLE = "FASTVIDEO_NVFP4_MM_ROW_SPLIT"
OPTIONS = (16, False, "cudnn", True)


def operands(problem):
    return [problem.arguments[name] for name in ("a", "b", "a_descale", "b_descale", "alpha", "out_dtype")]


def placeholders(rows, depth=64, columns=32, scale_shape=None):
    shapes = [(rows, depth // 2), (depth // 2, columns), scale_shape or (rows, 4), (4, 128)]
    return [*(torch.empty(shape, device="meta") for shape in shapes), None, torch.bfloat16]


@pytest.mark.parametrize("rows", [16384, 20481, 35000, 35328])
@pytest.mark.parametrize("parts", [1, 2, 4])
def test_chunks_tile_the_rows(nvfp4, rows, parts):
    a, scales = torch.arange(rows)[:, None], torch.arange(rows + -rows % 128)[:, None]
    chunks = nvfp4._mm_fp4_row_chunks(a, scales, parts)
    assert [chunk[0].item() for chunk, _ in chunks] == [i * (rows // parts // 128 * 128) for i in range(parts)]
    assert all(chunk[0] == chunk_scales[0] for chunk, chunk_scales in chunks)
    assert torch.equal(torch.cat([chunk for chunk, _ in chunks]), a)
    assert torch.equal(torch.cat([chunk_scales for _, chunk_scales in chunks]), scales)
    assert all(chunk._base is a._base for chunk, _ in chunks)


@pytest.mark.parametrize(("rows", "lengths"), [(0, []), (5, [5]), (128, [128]), (300, [128, 128, 44])])
def test_few_rows_give_no_empty_chunk_and_scales_end_where_they_do(nvfp4, rows, lengths):
    chunks = nvfp4._mm_fp4_row_chunks(torch.empty(rows, 2), torch.empty(rows, 1), 4)
    assert [(len(chunk), len(scales)) for chunk, scales in chunks] == [(length, length) for length in lengths]


@pytest.mark.parametrize("small_tiles", [False, True])
def test_chunked_product(nvfp4, draw, small_tiles):
    problem = draw(Product(270, 40, 64, small_tiles=small_tiles))
    judge(nvfp4, problem, [nvfp4._mm_fp4_chunked(*operands(problem), 16, small_tiles, "cudnn", True, 2)])


@pytest.fixture
def parts_taken(nvfp4, monkeypatch):
    """Runs `_mm_fp4_row_split`, and gives the `parts` of each product that it asked for."""
    chunked = mock.Mock()
    monkeypatch.setattr(nvfp4.row_split, "_mm_fp4_chunked", chunked)

    def run(*arguments):
        chunked.reset_mock()
        assert nvfp4._mm_fp4_row_split(*arguments) is chunked.return_value
        assert all(call.args[:-1] == arguments and not call.kwargs for call in chunked.call_args_list)
        return [call.args[-1] for call in chunked.call_args_list]

    return run


@pytest.mark.parametrize(
    ("policy", "shape", "small_tiles", "parts"),
    [
        ("table", (35000, 14336, 5376), False, 2),
        ("table", (35000, 5376, 14336), False, 1),
        ("off", (35000, 14336, 5376), False, 1),
        ("", (35000, 14336, 5376), False, 1),
        ("table", (35000, 14336, 5376), True, 1),
        ("table", (35000, 14336, 5376, (35072 * 896,)), False, 1),
        ("auto", (35000, 14336, 5376, (34999, 896)), False, 1),
    ],
)
def test_policy(parts_taken, monkeypatch, policy, shape, small_tiles, parts):
    monkeypatch.setenv(VARIABLE, policy)
    assert parts_taken(*placeholders(*shape), 16, small_tiles, "cudnn", True) == [parts]


def test_auto_times_each_shape_once(nvfp4, parts_taken, monkeypatch):
    monkeypatch.setenv(VARIABLE, "auto")
    monkeypatch.setattr(nvfp4.row_split, "_fastest_parts", {})
    times = iter([3, 1, 2, 3, 2, 1])
    monkeypatch.setattr(nvfp4.row_split, "_seconds", lambda call, device: (call(), next(times))[1])
    assert parts_taken(*placeholders(20000), *OPTIONS) == [1, 2, 4, 2]
    assert parts_taken(*placeholders(20000), *OPTIONS) == [2]
    assert parts_taken(*placeholders(30000), *OPTIONS) == [1, 2, 4, 4]


def test_auto_gives_the_product(nvfp4, draw, monkeypatch):
    monkeypatch.setenv(VARIABLE, "auto")
    problem = draw(Product(130, 16, 16))
    judge(nvfp4, problem, [nvfp4._mm_fp4_row_split(*operands(problem), *OPTIONS)])


@pytest.mark.gpu
def test_auto_does_not_time_under_capture(nvfp4, draw, monkeypatch):
    problem = draw(Product(16384, 128, 256))
    [expected] = problem.call(nvfp4)
    monkeypatch.setenv(VARIABLE, "auto")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = nvfp4._mm_fp4(*operands(problem), None, backend="cudnn")
    graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.parametrize(
    ("policy", "rows", "backend", "out", "splits"),
    [
        ("table", 16384, "cudnn", None, True),
        ("auto", 16384, "cudnn", None, True),
        ("off", 16384, "cudnn", None, False),
        ("table", 16383, "cudnn", None, False),
        ("table", 16384, "auto", None, False),
        ("table", 16384, "cudnn", "given", False),
    ],
)
def test_only_tall_cudnn_calls_that_opt_in_are_diverted(nvfp4, monkeypatch, policy, rows, backend, out, splits):
    monkeypatch.setenv(VARIABLE, policy)
    whole, split, given = mock.Mock(), mock.Mock(), placeholders(rows)
    monkeypatch.setattr(nvfp4.ops, "mm_fp4", whole)
    monkeypatch.setattr(nvfp4.row_split, "_mm_fp4_row_split", split)
    result = nvfp4._mm_fp4(*given, out, use_nvfp4=True, backend=backend)
    taken, other = (split, whole) if splits else (whole, split)
    taken.assert_called_once_with(*given, *([] if splits else [out]), 16, False, backend, True)
    assert result is taken.return_value and not other.called


def test_a_number_as_alpha_and_a_given_out(nvfp4, draw):
    problem = draw(Product(5, 16, 64))
    a, b, a_scales, b_scales, alpha, dtype = operands(problem)
    out = a.new_empty(5, 16, dtype=dtype)
    nvfp4._register_ops_once()  # as upstream's callers do
    assert nvfp4._mm_fp4(a, b, a_scales, b_scales, alpha.item(), dtype, out) is out
    judge(nvfp4, problem, [out])


@pytest.mark.parametrize("gives_out", [False, True])
def test_compiled_calls_stay_whole(nvfp4, draw, compile_whole, monkeypatch, gives_out):
    monkeypatch.setenv(VARIABLE, "auto")
    monkeypatch.setattr(nvfp4.row_split, "_LEAST_SPLIT_ROWS", 1)
    monkeypatch.setattr(nvfp4.row_split, "_mm_fp4_row_split", None)
    problem = draw(Product(5, 16, 64))
    out = problem.arguments["a"].new_zeros(5, 16, dtype=torch.bfloat16) if gives_out else None
    result = compile_whole(nvfp4._mm_fp4)(*operands(problem), out, backend="cudnn")
    for product in (result, out) if gives_out else (result,):
        judge(nvfp4, problem, [product])


def test_bad_arguments(nvfp4, monkeypatch):
    with pytest.raises(TypeError, match="skip_check"):
        nvfp4._mm_fp4(*placeholders(5), None, skip_check=True)
    with pytest.raises(TypeError, match="a must be a tensor, got list"):
        nvfp4._mm_fp4([1], *placeholders(5)[1:], None)
    with pytest.raises(ValueError, match=r"parts.*got 0"):
        nvfp4._mm_fp4_chunked(*placeholders(300), *OPTIONS, 0)
    with pytest.raises(ValueError, match=r"a_scale.*got \[1536\]"):
        nvfp4._mm_fp4_chunked(*placeholders(300, scale_shape=(1536,)), *OPTIONS, 2)
    monkeypatch.setenv(VARIABLE, "on")
    with pytest.raises(ValueError, match=f"{VARIABLE}.*got 'on'"):
        nvfp4._mm_fp4(*placeholders(16384), None, backend="cudnn")
