"""Each tile of the Hopper path, whichever shapes would choose it."""

from importlib import import_module

import pytest
import torch

from dropin.parity import ParityError
from dropin.paths import available_paths, taking
from dropin.problem import judge, poisoned_allocations
from dropin.suites.nvfp4.cases import Linear, Product

pytestmark = pytest.mark.gpu

F16, F32 = torch.float16, torch.float32

# Each has part of a tile on every side. TMA loads only every other row of depth 1,104.
FORMS = {
    "plain": lambda rows: Linear(rows, 1000, 1120, alpha="each", scales="any"),
    "arranged": lambda rows: Product(rows, 1000, 1120),
    "unaligned": lambda rows: Linear(rows, 1001, 1104, F16, bias=F32),
    "fp32": lambda rows: Linear(rows // 3, 1000, 544, F32),
    "fp32-long": lambda rows: Linear(rows // 3, 1000, 1120, F32),
}
# By columns, programs on a multiprocessor and form, the tiles' rows.
TILES = {
    (128, 1, "plain"): (32, 48, 96, 112, 144, 192, 208, 256, 304, 320),
    (128, 1, "arranged"): (64, 80, 160, 240, 288),
    (128, 1, "unaligned"): (128, 176, 272, 320),
    (128, 1, "fp32"): (224,),
    (128, 2, "arranged"): (64,),
    (128, 2, "unaligned"): (16,),
    (128, 2, "fp32"): (32,),
    (64, 1, "plain"): (16, 64, 160),
    (64, 1, "arranged"): (32, 192),
    (64, 1, "unaligned"): (96, 128),
}

CASES = [(rows, *key) for key in TILES for rows in TILES[key]]
KNOWN_MISS = pytest.mark.xfail(raises=ParityError, strict=False, reason="tensor cores truncate their float32 sums")
CASES += [pytest.param(*case[:3], "fp32-long", marks=KNOWN_MISS) for case in CASES if case[3] == "fp32"]


@pytest.mark.parametrize(("rows", "columns", "programs", "form"), CASES)
def test_tile(nvfp4, draw, device, monkeypatch, fresh_plans, rows, columns, programs, form):
    """Three programs take several jobs each. Of a wide tile's 24, the last five are split."""
    if "hopper" not in available_paths(device):
        pytest.skip("needs Hopper")
    choice, plan = (import_module(f".product.hopper.{name}", nvfp4.__name__) for name in ("choice", "plan"))
    [tile] = [tile for tile in (choice.TILES, choice.SHORT_TILES)[programs - 1] if tile[:2] == (rows, columns)]
    splits = (3, 19) if columns == 128 else ()
    chosen = choice.Tiles(tile, form == "arranged" or programs == 2, programs, *splits)
    monkeypatch.setattr(plan, "choose", lambda *_: chosen)
    described = nvfp4._runtime.device.describe_device(torch.device(device, 0))
    monkeypatch.setattr(nvfp4._runtime.device, "describe_device", lambda _: described._replace(multiprocessors=3))
    problem = draw(FORMS[form](3 * rows - (5 if rows % 64 else 45)))
    with taking("hopper"), poisoned_allocations():
        results = problem.call(nvfp4)
    if form == "fp32-long":  # the limit that holds at any depth, which the mark does not excuse
        [exact] = problem.call(nvfp4.reference, precision=torch.float64)
        assert (results[0] - exact).abs().max() < 1120 / 16 * 2**-23 * exact.abs().max()
    judge(nvfp4, problem, results)
