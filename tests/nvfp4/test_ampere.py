"""Each form of the Ampere path, whichever shapes would choose it. Hopper runs them as an sm_86 would."""

import random
from contextlib import nullcontext
from importlib import import_module

import pytest
import torch

from dropin.paths import acting_as, available_paths, taking, watching_launches
from dropin.problem import judge, poisoned_allocations
from dropin.suites.nvfp4.cases import Linear, Product

from ..harness.targets import TARGETS

F16, F32 = torch.float16, torch.float32

# Each has part of a tile on every side. At depth 1,104, rows of codes are aligned to only 8 bytes.
FORMS = {
    "plain": lambda rows: Linear(rows, 1000, 1120, alpha="each", scales="any"),
    "packed": lambda rows: Product(rows, 1000, 1120, scales="any", small_tiles=True),
    "unaligned": lambda rows: Linear(rows, 1001, 1104, F16, bias=F32),
}


@pytest.fixture
def plan(nvfp4):
    return import_module(".product.ampere.plan", nvfp4.__name__)


@pytest.fixture
def choice(nvfp4):
    return import_module(".product.ampere.choice", nvfp4.__name__)


@pytest.fixture
def run(nvfp4, draw, device, fresh_plans):
    """Judge a case, and return its launches."""
    paths = available_paths(device)
    if paths == ["portable"]:
        pytest.skip("needs an NVIDIA GPU")

    def run(case):
        problem, launched = draw(case), []
        with taking("ampere") as taken, watching_launches(launched.append), poisoned_allocations():
            results = problem.call(nvfp4)
        assert taken == {"ampere"}
        judge(nvfp4, problem, results)
        return [launch.name for launch in launched]

    with nullcontext() if "ampere" in paths else acting_as("sm_86"):
        yield run


@pytest.mark.gpu
@pytest.mark.parametrize(("form", "splits"), [("plain", 1), ("packed", 3), ("unaligned", 1)])
@pytest.mark.parametrize("number", range(4))
def test_tile(plan, choice, run, monkeypatch, number, form, splits):
    monkeypatch.setattr(plan, "choose", lambda _, rows, card: choice.Tiles(choice.tiles_for(card)[number], splits))
    assert "multiply_warp_tile" in run(FORMS[form]((32 << number) - 5))


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("rows", "height"), [(3, 8), (27, 16)])
def test_few_rows(plan, run, monkeypatch, rows, height, form):
    monkeypatch.setattr(plan, "choose", lambda *_: plan.FewRows(height, 4))
    assert run(FORMS[form](rows)) == ["multiply_few_rows"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [Product(300, 301, 80, F16, out_gap=3), Linear(300, 300, 80, alpha="each"), Linear(100, 300, 80, F32)],
    ids=["packed", "plain", "fp32"],
)
def test_chunks_by_cublas(nvfp4, plan, run, monkeypatch, case):
    cublas = import_module(".product.ampere.cublas", nvfp4.__name__)
    monkeypatch.setattr(plan, "fewest_rows_for_cublas", lambda *_: 1)
    monkeypatch.setattr(cublas, "WEIGHT_BYTES", 30_000)
    monkeypatch.setattr(cublas, "SUM_BYTES", 150_000)
    assert run(case).count("finish_sums") == 7


@pytest.mark.gpu
@pytest.mark.parametrize("case", [Product(300, 304, 80), Linear(300, 304, 80, bias=None)], ids=["packed", "plain"])
def test_cublas_applies_one_alpha_itself(nvfp4, plan, run, monkeypatch, case):
    cublas = import_module(".product.ampere.cublas", nvfp4.__name__)
    monkeypatch.setattr(plan, "fewest_rows_for_cublas", lambda *_: 1)
    monkeypatch.setattr(cublas, "WEIGHT_BYTES", 30_000)
    monkeypatch.setattr(cublas, "SUM_BYTES", 30_000)
    assert "finish_sums" not in run(case)
    ones = torch.ones(16, 16, dtype=torch.bfloat16, device="cuda")
    assert (torch.addmm(ones, ones, ones, alpha=2) == 33).all()  # torch's own alpha is on the host


@pytest.mark.gpu
def test_cublas_reads_alpha_at_each_replay(nvfp4, plan, run, draw, monkeypatch):
    monkeypatch.setattr(plan, "fewest_rows_for_cublas", lambda *_: 1)
    problem = draw(Product(300, 304, 80))
    with taking("ampere"):
        [first] = problem.call(nvfp4)
        first = first.clone()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            [replayed] = problem.call(nvfp4)
    problem.arguments["alpha"].mul_(2)
    graph.replay()
    assert torch.equal(replayed, 2 * first)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, F16])
def test_torchs_settings_lose_no_precision(plan, run, monkeypatch, dtype):
    monkeypatch.setattr(plan, "fewest_rows_for_cublas", lambda *_: 1)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    run(Linear(70, 64, 8192, dtype))
    run(Product(70, 64, 8192, dtype, alpha=0.01))


@pytest.mark.parametrize("target", [target for target in TARGETS if target.startswith("sm_") and target != "sm_90"])
@pytest.mark.parametrize("multiprocessors", [28, 170])
def test_splits_are_never_empty_and_their_sums_are_small(nvfp4, choice, target, multiprocessors):
    card, draw = nvfp4._runtime.Device(*TARGETS[target])._replace(multiprocessors=multiprocessors), random.Random(0)
    for _ in range(200):
        rows, columns, blocks = (draw.randrange(1, 1 << draw.randrange(1, bits)) for bits in (19, 18, 13))
        layer = choice.Layer(columns, 16 * blocks, draw.random() < 0.3, draw.random() < 0.9)
        chosen = choice.choose(layer, rows, card)
        if isinstance(chosen, choice.Tiles):
            assert chosen.splits <= -(-blocks // (4 * chosen.tile.steps))
            assert chosen.splits == 1 or 4 * chosen.splits * rows * columns < 256 << 20
        else:
            assert layer.is_direct
