"""What parity on random inputs does not show of the products."""

from importlib import import_module

import pytest
import torch

from dropin.parity import compare_exactly
from dropin.paths import taking, watching_launches
from dropin.problem import judge
from dropin.suites.nvfp4.cases import Linear, Product
from dropin.suites.nvfp4.inputs import NAN_SCALE, random_codes, random_scales, tile_scales


def every_code_and_scale(device):
    """[127, 64] weights: row s has the scale byte s, and all 16 codes in each block, rotated by the block."""
    codes = (torch.arange(16) + torch.arange(4)[:, None] * 5).flatten() % 16
    packed = (codes[::2] | codes[1::2] << 4).to(torch.uint8).repeat(127, 1)
    return packed.to(device), tile_scales(torch.arange(127, dtype=torch.uint8)[:, None].repeat(1, 4)).to(device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_weight_is_exact(nvfp4, device, path, dtype):
    codes, scales = every_code_and_scale(device)
    with taking(path):
        out = nvfp4.linear_fp4(torch.eye(64, dtype=dtype, device=device), codes, scales)
    assert torch.equal(out.T.float(), nvfp4.reference.e2m1_and_ufp8sf_scale_to_float(codes, scales))


def test_every_activation_is_exact(nvfp4, device, path):
    codes, scales = every_code_and_scale(device)
    identity, unit_scales = nvfp4.nvfp4_quantize(6 * torch.eye(64, device=device).half(), 1.0)
    with taking(path):
        out = nvfp4.mm_fp4(codes, identity.T, scales, unit_scales.T, out_dtype=torch.float16)
    assert torch.equal(out.float(), 6 * nvfp4.reference.e2m1_and_ufp8sf_scale_to_float(codes, scales))


@pytest.mark.slow
def test_alpha_comes_before_the_one_rounding(nvfp4, draw, path):
    """With scales of 1 the sums are exact in any order, so only a second rounding could change a bit."""
    problem = draw(Product(19, 130, 1024))
    for name in "a_descale", "b_descale":
        problem.arguments[name].fill_(0x38)
    with taking(path):
        compare_exactly("out", *problem.call(nvfp4), *problem.call(nvfp4.reference))


def test_a_nan_scale_spoils_its_own_row_or_column(nvfp4, device, path):
    with torch.device(device):
        a_scales, b_scales = random_scales(5, 128), random_scales(70, 128)
        a_scales[3, 1] = b_scales[66, 7] = NAN_SCALE
        operands = random_codes(5, 128), random_codes(70, 128).T, tile_scales(a_scales), tile_scales(b_scales).T
        with taking(path):
            out = nvfp4.mm_fp4(*operands)
        assert torch.equal(out.isnan(), (torch.arange(5) == 3)[:, None] | (torch.arange(70) == 66))


def test_quantised_product_is_near_the_real_one(nvfp4, device, path):
    torch.manual_seed(0)
    a, b = torch.randn(48, 256, device=device).bfloat16(), torch.randn(128, 256, device=device).bfloat16()
    a_global, b_global = (2688 / x.float().abs().max() for x in (a, b))
    (a_codes, a_scales), (b_codes, b_scales) = nvfp4.nvfp4_quantize(a, a_global), nvfp4.nvfp4_quantize(b, b_global)
    with taking(path):
        out = nvfp4.mm_fp4(a_codes, b_codes.T, a_scales, b_scales.T, 1 / (a_global * b_global)).float()
    real = a.float() @ b.float().T
    assert (out - real).norm() / real.norm() < 0.15


def test_out_is_returned_and_nothing_around_it_is_written(nvfp4, draw, device, path):
    problem = draw(Product(5, 37, 64))
    frame = torch.full((7, 40), 9.0, dtype=torch.bfloat16, device=device)
    out = frame[1:6, 1:38]
    with taking(path):
        assert nvfp4.mm_fp4(**problem.arguments, out=out) is out
    judge(nvfp4, problem, [out])
    out.fill_(9.0)
    assert (frame == 9).all()


FORMS = {
    "typed codes": lambda x: {name: x[name].view(torch.float4_e2m1fn_x2) for name in "ab"},
    "typed scales": lambda x: {name: x[name].view(torch.float8_e4m3fn) for name in ("a_descale", "b_descale")},
    "flat scales": lambda x: {"a_descale": x["a_descale"].flatten(), "b_descale": x["b_descale"].T.flatten()},
    "untransposed scales": lambda x: {"b_descale": x["b_descale"].T},
    "scales of more rows": lambda x: {"a_descale": x["a_descale"].repeat(2, 1)},
    "copied codes": lambda x: {"a": x["a"].T.contiguous().T, "b": x["b"].contiguous()},
    "scalar alpha": lambda x: {"alpha": x["alpha"][0]},
    "host alpha": lambda x: {"alpha": x["alpha"].cpu().double()},
    "number alpha": lambda x: {"alpha": x["alpha"].item()},
    "numpy alpha": lambda x: {"alpha": x["alpha"].cpu().numpy()[0]},
    "hints": lambda x: {"backend": "cutlass", "enable_pdl": False, "skip_check": True},
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_of_the_operands(nvfp4, draw, form):
    problem = draw(Product(5, 37, 128))
    compare_exactly("out", *problem.call(nvfp4, **FORMS[form](problem.arguments)), *problem.call(nvfp4))


@pytest.mark.parametrize("shape", [(0, 32, 64), (4, 0, 64), (4, 32, 0), (300, 32, 0)])
@pytest.mark.parametrize("kind", [Product, Linear])
def test_empty_products(nvfp4, draw, path, kind, shape):
    problem = draw(kind(*shape))
    with taking(path):
        compare_exactly("out", *problem.call(nvfp4), *problem.call(nvfp4.reference))


@pytest.mark.parametrize("leading", [(), (2, 3)])
def test_linear_keeps_leading_dimensions(nvfp4, draw, leading):
    problem = draw(Linear(torch.Size(leading).numel(), 32, 64))
    [out] = problem.call(nvfp4, x=problem.arguments["x"].view(*leading, 64))
    compare_exactly("out", out, problem.call(nvfp4)[0].view(*leading, 32))


@pytest.mark.parametrize(
    "case", [Product(900, 300, 64), Product(900, 300, 48, small_tiles=True), Linear(900, 300, 64, alpha="each")]
)
@pytest.mark.slow
def test_chunks_give_the_whole_product(nvfp4, draw, path, monkeypatch, fresh_plans, case):
    monkeypatch.setattr(nvfp4.product.op, "DECODED_ACTIVATION_BYTES", 80_000)
    monkeypatch.setattr(import_module(".product.portable.plan", nvfp4.__name__), "DECODED_WEIGHT_BYTES", 25_000)
    problem, launched = draw(case), []
    with taking(path), watching_launches(lambda launch: launched.append(launch.name)):
        results = problem.call(nvfp4)
    judge(nvfp4, problem, results)
    products = [name for name in launched if name.startswith("multiply")]
    # Only the portable path decodes the weights, and so cuts them too.
    of_weights = 3 if case.depth == 64 else 2
    assert products in (["multiply_tile"] * 2 * of_weights, ["multiply_tiles"] * 2, ["multiply_warp_tile"] * 2)


@pytest.mark.gpu
def test_weights_that_an_earlier_launch_wrote_are_seen(nvfp4, draw, path):
    """The Hopper path starts to load its weights before its activations are ready."""
    first, second = (draw(Product(16, 4096, 4096), number) for number in (0, 1))
    weights = [problem.arguments["b"].clone() for problem in (first, second)]
    with taking(path):
        expected = [first.call(nvfp4, b=b)[0] for b in weights]
        graph, outs = torch.cuda.CUDAGraph(), []
        with torch.cuda.graph(graph):
            for turn in range(50):
                first.arguments["b"].copy_(weights[turn % 2])
                outs += first.call(nvfp4)
    graph.replay()
    assert all(torch.equal(out, expected[turn % 2]) for turn, out in enumerate(outs))
