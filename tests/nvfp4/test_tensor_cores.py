"""The opt-in path for Blackwell, which no test has run on one."""

import json
import os

import pytest
import torch
from triton.runtime.interpreter import TensorHandle

from dropin.paths import taking
from dropin.problem import judge
from dropin.suites.nvfp4.cases import Linear, Product

from ..harness.processes import output_of
from ..harness.targets import TARGETS

VARIABLE = "DROPIN_FP4_TENSOR_CORES"


@pytest.mark.host
@pytest.mark.parametrize("target", ["sm_100", "sm_120"])
def test_compiles_to_block_scaled_instructions(target, tmp_path):
    """`check_binary` looks for them."""
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), VARIABLE: "1"}
    output = output_of("-m", "tests.harness.cross_compile", "nvfp4", target, "blackwell", environment=environment)
    [call] = json.loads(output.splitlines()[-1])["compiled"]
    [launch] = call["launches"]
    assert launch["path"] == "blackwell" and launch["shared_memory"] <= TARGETS[target][3]


@pytest.fixture
def blackwell(nvfp4, device, monkeypatch, fresh_plans):
    """The interpreter as a Blackwell card, with the reference's decoding in place of the instruction."""
    if device != "cpu":
        pytest.skip("needs the interpreter")
    monkeypatch.setattr(nvfp4._runtime.device, "describe_device", lambda _: nvfp4._runtime.Device(*TARGETS["sm_100"]))

    def decode(codes, scales):
        tensors = torch.tensor(codes.copy()), torch.tensor(scales.data.copy())
        return nvfp4.reference.e2m1_and_ufp8sf_scale_to_float(*tensors, is_sf_swizzled_layout=False).numpy()

    def dot_scaled(_, left, left_scales, _left_format, right, right_scales, *rest):
        sums = rest[-1]
        return TensorHandle(
            sums.data + decode(left.data, left_scales) @ decode(right.data.T, right_scales).T, sums.dtype
        )

    monkeypatch.setattr("triton.runtime.interpreter.InterpreterBuilder.create_dot_scaled", dot_scaled, raising=False)


@pytest.mark.parametrize(
    ("opted_in", "wanted", "case", "path"),
    [
        ("1", "auto", Product(131, 130, 464), "blackwell"),
        ("1", "auto", Product(9, 16, 48, small_tiles=True, out_gap=3), "blackwell"),
        ("1", "auto", Linear(9, 48, 192, alpha="each", quantize_input=True), "blackwell"),
        ("1", "portable", Product(9, 16, 64), "portable"),
    ],
)
def test_taken_only_when_asked_for(nvfp4, draw, blackwell, monkeypatch, opted_in, wanted, case, path):
    monkeypatch.setenv(VARIABLE, opted_in)
    problem = draw(case)
    with taking(wanted) as taken:
        results = problem.call(nvfp4)
    assert taken == {path}
    judge(nvfp4, problem, results)


@pytest.mark.parametrize(
    ("opted_in", "case", "path", "last_launch"),
    [
        ("1", Linear(9, 16, 64), "ampere", "multiply_few_rows"),
        ("", Product(9, 16, 64), "ampere", "multiply_few_rows"),
        ("", Product(257, 16, 1024), "ampere", "finish_sums"),
        ("", Product(257, 16, 64), "portable", "multiply_tile"),
        ("", Linear(257, 16, 1024, torch.float16), "portable", "add_splits"),
    ],
)
def test_other_products_on_blackwell(nvfp4, draw, blackwell, monkeypatch, opted_in, case, path, last_launch):
    """Many rows never take warp-level MMA where tcgen05 is at hand."""
    monkeypatch.setenv(VARIABLE, opted_in)
    problem = draw(case)
    with taking("auto"), nvfp4._runtime.rehearsal.rehearsing() as plans:
        problem.call(nvfp4)
    assert (plans[0].launches[-1].path, plans[0].launches[-1].name) == (path, last_launch)
    assert {path} in problem.allowed_paths("ampere")


def test_unknown_choice(nvfp4, draw, monkeypatch):
    monkeypatch.setenv(VARIABLE, "yes")
    with pytest.raises(ValueError, match=f"{VARIABLE}.*got 'yes'"):
        draw(Product(1, 1, 16)).call(nvfp4)
