"""A bad argument is named, with its value, before anything is launched."""

import pytest
import torch

from dropin.paths import watching_launches
from dropin.problem import OUTPUT_GRADIENT
from dropin.suites.vsa.cases import Packed, Pool, Raster, TopK

from . import cases

POOL, TOPK, RASTER, PACKED = Pool((64, 3)), TopK((1, 1, 2, 3), 1), Raster((1, 2, 5), 0.5), Packed(cases.SHORT)
MAP, INDICES, VIDEO = cases.sparse(), cases.sparse(selection=torch.int32), cases.video()
BSHD = cases.video(bshd=True, heads=2)

BAD = [
    (POOL, "x", lambda x: x[0], ValueError, r"shape \[batch, heads, length, d\], got \[2, 128, 128\]"),
    (POOL, "x", lambda x: x.double(), TypeError, "got torch.float64"),
    (POOL, "x", lambda x: x[:, :, :100], ValueError, "64 slots, got 100"),
    (POOL, "block_elements", lambda _: 0, ValueError, "at least 1, got 0"),
    (POOL, "variable_block_sizes", lambda x: x[:1], ValueError, r"\[2\], got \[1\]"),
    (POOL, "variable_block_sizes", lambda x: x.float(), TypeError, "got torch.float32"),
    (POOL, "variable_block_sizes", lambda x: x.tolist(), TypeError, "a tensor, got list"),
    (TOPK, "scores", lambda x: x.int(), TypeError, "got torch.int32"),
    (TOPK, "topk", lambda _: -1, ValueError, "at least 0, got -1"),
    (TOPK, "topk", lambda _: 1.5, TypeError, "an integer, got 1.5"),
    (MAP, "q", lambda x: x.float(), TypeError, "got torch.float32"),
    (MAP, "q", lambda x: x.repeat(1, 1, 1, 2), ValueError, "from 1 to 128, got 256"),
    (MAP, "q", lambda x: x[:, :, :63], ValueError, "64 slots, got 63"),
    (MAP, "k", lambda x: x.half(), TypeError, "torch.bfloat16, got torch.float16"),
    (MAP, "k", lambda x: x.to("meta"), ValueError, "got meta"),
    (MAP, "v", lambda x: x[..., :64], ValueError, r"got \[1, 1, 192, 64\]"),
    (MAP, "block_map", lambda x: x[0, 0], ValueError, r"3 or 4 dimensions, got shape \[1, 3\]"),
    (MAP, "block_map", lambda x: x[None], ValueError, "3 or 4 dimensions"),
    (MAP, "block_map", lambda x: x[..., :2], ValueError, r"\[1, 1, 1, 3\], got \[1, 1, 1, 2\]"),
    (MAP, "block_map", lambda x: x.repeat(2, 1, 1, 1), ValueError, r"got \[2, 1, 1, 3\]"),
    (MAP, "block_map", lambda x: x.to("meta"), ValueError, "got meta"),
    (MAP, "block_map", lambda _: None, TypeError, "got NoneType"),
    (MAP, "variable_block_sizes", lambda x: x[None], ValueError, r"\[3\], got \[1, 3\]"),
    (INDICES, "q2k_idx", lambda x: x.float(), TypeError, "got torch.float32"),
    (INDICES, "q2k_idx", lambda x: x.repeat(1, 1, 2, 1), ValueError, r"got \[1, 1, 2, 3\]"),
    (INDICES, "q2k_num", lambda x: x[0], ValueError, r"\[1, 1, 1\], got \[1, 1\]"),
    (VIDEO, "k", lambda x: x.repeat(2, 1, 1, 1), ValueError, r"got \[2, 1, 192, 128\]"),
    (VIDEO, "k", lambda x: x.repeat(1, 2, 1, 1), ValueError, r"got \[1, 2, 192, 128\]"),
    (VIDEO, "v", lambda x: x[:, :, :128], ValueError, r"got \[1, 1, 128, 128\]"),
    (VIDEO, "variable_block_sizes", lambda x: x[:2], ValueError, r"\[3\], got \[2\]"),
    (VIDEO, "q_variable_block_sizes", lambda x: x[:1], ValueError, r"\[2\], got \[1\]"),
    (VIDEO, "topk", lambda _: -2, ValueError, "got -2"),
    (VIDEO, "block_size", lambda _: 8, ValueError, "64, 128 or 256 slots, got 8"),
    (VIDEO, "block_size", lambda _: (8, 8), ValueError, r"three integers, got \(8, 8\)"),
    (VIDEO, "block_size", lambda _: (-4, -4, 4), ValueError, "got -4"),
    (VIDEO, "block_size", lambda _: 64.0, TypeError, "got 64.0"),
    (VIDEO, "compress_attn_weight", lambda x: x[..., :1], ValueError, r"got \[1, 1, 128, 1\]"),
    (VIDEO, "compress_attn_weight", lambda x: x.half(), TypeError, "got torch.float16"),
    (VIDEO, "compress_attn_weight", lambda _: torch.nan, ValueError, "finite, got nan"),
    (VIDEO, "compress_attn_weight", lambda _: 1j, TypeError, "a real number or None, got 1j"),
    (VIDEO, "topk", lambda _: torch.ones(2), TypeError, "an integer, got tensor"),
    (BSHD, "k", lambda x: x[:, :, :1], ValueError, r"\[1, length, 2, 128\], got \[1, 192, 1, 128\]"),
    (BSHD, "compress_attn_weight", lambda x: x.transpose(1, 2), ValueError, r"got \[1, 2, 128, 128\]"),
    (RASTER, "q", lambda x: x[:, :, :9], ValueError, r"the 10 tokens of grid \(1, 2, 5\), got 9"),
    (RASTER, "grid", lambda _: 10, TypeError, "got 10"),
    (RASTER, "grid", lambda _: (0, 2, 5), ValueError, "got 0"),
    (RASTER, "sparsity", lambda _: 80, ValueError, "from 0 to 1, got 80"),
    (RASTER, "sparsity", lambda _: torch.nan, ValueError, "got nan"),
    (RASTER, "sparsity", lambda _: None, TypeError, "got None"),
    (RASTER, "gate", lambda x: x[0], ValueError, r"got \[1, 10, 128\]"),
    (RASTER, "gate", lambda _: -torch.inf, ValueError, "finite, got -inf"),
    (RASTER, "gate", lambda _: 1e39, ValueError, r"float32's range, got 1e\+39"),
    (VIDEO, "compress_attn_weight", lambda _: -(10**400), ValueError, "float32's range, got -1000"),
    (RASTER, "gate", lambda _: "0", TypeError, "got '0'"),
    (RASTER, "sparsity", lambda _: torch.inf, ValueError, "finite, got inf"),
    (RASTER, "tile_size", lambda _: (3, 3, 3), ValueError, r"\(3, 3, 3\) must hold 64"),
    (PACKED, "q", lambda x: x[None], ValueError, r"\[length, heads, d\], got \[1, 25, 2, 128\]"),
    (PACKED, "cu_seqlens_kv", lambda x: x[:2], ValueError, r"\[3\], got \[2\]"),
    (PACKED, "q2k_idx_list", lambda x: x[:1], ValueError, "2 sequences, got 1"),
    (PACKED, "q2k_num_list", lambda x: x[0], TypeError, "got Tensor"),
    (PACKED, "q2k_num_list", lambda x: [x[0], x[1][0]], ValueError, r"\[1\] must have shape .* got \[2, 1\]"),
    (PACKED, "q_variable_block_sizes_list", lambda x: [x[0], x[1][:0]], ValueError, r"\[1\], got \[0\]"),
    (PACKED, "block_size", lambda _: 32, ValueError, "got 32"),
]


@pytest.mark.parametrize(("case", "name", "spoil", "error", "message"), BAD, ids=[row[1] for row in BAD])
def test_is_refused(vsa, draw, case, name, spoil, error, message):
    problem, launches = draw(case), []
    arguments = problem.arguments | {name: spoil(problem.arguments.get(name))}
    arguments.pop(OUTPUT_GRADIENT, None)
    with watching_launches(launches.append), pytest.raises(error, match=rf"\b{name}\b.*{message}"):
        getattr(vsa, problem.function)(**arguments)
    assert launches == []


@pytest.mark.parametrize(
    ("name", "spoil", "is_unsupported"),
    [
        ("q", torch.Tensor.float, True),
        ("q", lambda x: x.repeat(1, 1, 1, 2), True),
        ("v", torch.Tensor.half, True),
        ("variable_block_sizes", torch.Tensor.float, True),
        ("block_size", lambda _: (2, 4, 4), True),
        ("compress_attn_weight", lambda x: x[..., :1], True),
        ("compress_attn_weight", lambda x: x[..., :2], False),
        ("q", torch.Tensor.int, False),
        ("v", lambda x: x[:, :, :128], False),
        ("block_size", lambda _: -4, False),
    ],
)
def test_only_what_fastvideo_may_take_is_unsupported(vsa, draw, name, spoil, is_unsupported):
    given = draw(cases.video(differentiated=())).arguments
    with pytest.raises((TypeError, ValueError), match=name) as raised:
        vsa.video_sparse_attn(**given | {name: spoil(given.get(name))})
    assert isinstance(raised.value, NotImplementedError) == is_unsupported


def test_a_second_derivative_is_refused(vsa, device):
    x = torch.ones(1, 1, 64, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
    sizes = torch.tensor([64], dtype=torch.int32, device=device)
    out = vsa.video_sparse_attn(x, x, x, sizes, sizes, 1)
    [gradient] = torch.autograd.grad(out.square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()
