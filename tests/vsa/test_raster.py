"""`video_attention` and its layer."""

import math

import pytest
import torch
from kernels import LayerRepository, Mode, kernelize, use_kernel_forward_from_hub, use_kernel_mapping

from dropin.project import NAMESPACE
from dropin.suites.vsa.cases import Raster


@pytest.fixture
def operator_calls(vsa, monkeypatch):
    """Replaces the tiled operator by `q * sizes[0]`, and collects the `topk` that it is given."""
    calls = []

    def attend(q, k, v, gate, sizes, q_sizes, topk, block, bshd):
        calls.append(topk)
        return q * sizes[0]

    monkeypatch.setattr(vsa.raster, "attend_both_branches", attend)
    return calls


def tokens_of(grid, device):
    return torch.randn(1, 1, math.prod(grid), 1, dtype=torch.bfloat16, device=device)


@pytest.mark.parametrize(
    ("grid", "sparsity", "topk"),
    [
        ((16, 28, 52), 0.8, 73),
        ((20, 28, 52), 0.8, 91),
        ((21, 30, 52), 0.9, 63),
        ((21, 45, 80), 0.9, 144),
        ((1, 1, 40), 0.7, 3),
        ((1, 1, 40), 0, 10),
        ((1, 1, 40), 1, 1),
    ],
)
def test_topk_is_the_exact_ceiling(vsa, device, operator_calls, grid, sparsity, topk):
    x = tokens_of(grid, device)
    vsa.video_attention(x, x, x, grid, sparsity)
    assert operator_calls == [topk]


def test_tiling_cached_in_inference_mode_serves_training(vsa, device, operator_calls):
    grid, cache = (2, 4, 5), vsa.raster._cached_tiling
    x = tokens_of(grid, device).requires_grad_()
    cache.cache_clear()
    with torch.inference_mode():
        vsa.video_attention(x, x, x, grid, 0.5)

    vsa.video_attention(x, x, x, list(grid), 0.5).sum().backward()

    assert (cache.cache_info().hits, x.grad.unique().tolist()) == (1, [32])


def test_one_compiled_function_takes_new_grids(vsa, device, compile_whole, operator_calls):
    compiled = compile_whole(vsa.video_attention, dynamic=True, backend="aot_eager")
    for grid in ((4, 4, 9), (5, 6, 7)):
        x = tokens_of(grid, device)
        assert torch.equal(compiled(x, x, x, grid, 0.5), x * 64)
    assert operator_calls == [2, 4]


def test_kernelize_swaps_in_the_layer(vsa, device, draw, pytestconfig):
    @use_kernel_forward_from_hub("VideoAttention")
    class DenseAttention(torch.nn.Module):
        def forward(self, q, k, v, grid, sparsity, gate=None):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v)

    namespace = pytestconfig.option.namespace
    layer = LayerRepository(
        f"{namespace or NAMESPACE}/vsa", layer_name="VideoAttention", version=1, trust_remote_code=bool(namespace)
    )
    arguments = draw(Raster((1, 2, 5), 0.5, differentiated=())).arguments
    del arguments["tile_size"]

    with use_kernel_mapping({"VideoAttention": {"rocm" if torch.version.hip else device: layer}}):
        mode = Mode.TRAINING | Mode.TORCH_COMPILE
        model = kernelize(DenseAttention(), mode=mode, device=torch.device(device), use_fallback=False)

    assert torch.equal(model(**arguments), vsa.video_attention(**arguments))
