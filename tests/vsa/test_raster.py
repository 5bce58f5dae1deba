"""`video_attention` and its layer."""

import math
from functools import partial

import pytest
import torch
from kernels import LayerRepository, Mode, kernelize, use_kernel_forward_from_hub, use_kernel_mapping

from dropin.paths import taking
from dropin.problem import poisoned_allocations
from dropin.project import NAMESPACE
from dropin.suites.vsa.cases import Raster

from .test_api import RecordingOps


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
def test_topk_is_the_exact_ceiling(vsa, grid, sparsity, topk):
    x = tokens_of(grid, "meta")
    with RecordingOps() as recorded:
        vsa.video_attention(x, x, x, grid, sparsity)
    assert [arguments[-2] for _, arguments, _ in recorded.calls] == [topk]


def test_a_call_in_inference_mode_leaves_nothing_that_stops_training(vsa, draw, fresh_plans):
    problem = draw(Raster((1, 2, 3), 0.5))
    with torch.inference_mode():
        out = problem.forward(vsa)()
    assert torch.equal(problem.call(vsa, grid=[1, 2, 3])[0], out)


@pytest.mark.slow
def test_one_compiled_function_takes_new_grids(vsa, device, compile_whole):
    compiled = compile_whole(vsa.video_attention, dynamic=True, backend="aot_eager")
    for grid in ((2, 2, 5), (2, 3, 9)):
        x = tokens_of(grid, device)
        assert torch.equal(compiled(x, x, x, grid, 0.5), vsa.video_attention(x, x, x, grid, 0.5))


def by_the_tiled_operator(vsa, q, k, v, grid, sparsity, tile_size, gate=None):
    tiling = vsa.build_vsa_metadata(grid, tile_size, q.device)
    sizes, slots = tiling["variable_block_sizes"], tiling["non_pad_index"][tiling["reverse_tile_partition_indices"]]
    shape = (*q.shape[:2], len(sizes) * math.prod(tile_size), q.shape[3])
    q, k, v, gate = (x if x is None else x.new_zeros(shape).index_copy(2, slots, x) for x in (q, k, v, gate))
    topk = math.ceil((1 - sparsity) * len(sizes))
    return vsa.video_sparse_attn(q, k, v, sizes, sizes, topk, tile_size, gate)[:, :, slots]


@pytest.mark.parametrize(
    ("case", "gate_dtype"),
    [
        (Raster((5, 2, 3), 0.5), torch.float32),
        (Raster((1, 9, 3), 0.5, (2, 8, 8), gate="none", dim=40, strides="unaligned"), None),
        pytest.param(Raster((9, 14, 13), 0.75, batch=2, heads=3), torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param(Raster((9, 14, 13), 0.75, batch=2, heads=3, gate="none"), None, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.slow
def test_it_has_the_bits_of_the_tiled_operator(vsa, draw, path, case, gate_dtype):
    """Although its results overwrite its tiled inputs."""
    problem = draw(case)
    if gate_dtype:
        problem.arguments["gate"] = problem.arguments["gate"].to(gate_dtype)
    with taking(path), poisoned_allocations():
        results, expected = problem.call(vsa), problem.call_function(partial(by_the_tiled_operator, vsa))
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "case",
    [
        Raster((1, 1, 3), 0.5, heads=2, dim=16),
        pytest.param(Raster((9, 14, 13), 0.75, batch=2, heads=3, gate="none"), marks=pytest.mark.gpu),
    ],
)
@pytest.mark.slow
def test_bshd_has_the_same_bits_in_its_own_order(vsa, draw, path, case):
    def transposed(module, q, k, v, gate=None, **options):
        q, k, v, gate = (x if x is None else x.transpose(1, 2).contiguous() for x in (q, k, v, gate))
        out = module.video_attention_bshd(q, k, v, gate=gate, **options)
        assert out.shape == q.shape and (module is vsa.reference or out.is_contiguous())
        return out.transpose(1, 2)

    problem = draw(case)
    with taking(path), poisoned_allocations():
        results, expected = problem.call_function(partial(transposed, vsa)), problem.call(vsa)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    torch.testing.assert_close(problem.call_function(partial(transposed, vsa.reference)), problem.call(vsa.reference))


def test_bshd_counts_tokens_along_its_second_dimension(vsa, device):
    x = tokens_of((1, 2, 5), device)
    with pytest.raises(ValueError, match=r"q must have the 10 tokens of grid \(1, 2, 5\), got 1"):
        vsa.video_attention_bshd(x, x, x, (1, 2, 5), 0.5)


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

    for gate in (arguments.pop("gate"), 0):
        assert torch.equal(model(**arguments, gate=gate), vsa.video_attention(**arguments, gate=gate))
