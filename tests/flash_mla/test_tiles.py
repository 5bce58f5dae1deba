"""The portable path's launch choices for other GPUs, run on whatever is here."""

import itertools
from importlib import import_module

import pytest
import triton

from dropin.paths import taking
from dropin.problem import judge, make_problem, poisoned_allocations
from dropin.suites.flash_mla.cases import Decode, Prefill, Scope

from ..harness.targets import TARGETS


@pytest.mark.parametrize(
    ("target", "case"),
    [
        ("sm_80", Decode(2, 1, 33, 576, Scope(300, lengths="ragged"), scales="mixed")),
        ("sm_80", Decode(2, 1, 16, 512, Scope(70), Scope(70, 2), scales="mixed")),
        ("gfx942", Prefill(3, 33, 576, 70)),
    ],
)
def test_other_gpus_tiles_give_the_same_answer(mla, device, monkeypatch, fresh_plans, target, case):
    """On a newer GPU, this is also what runs the FP8 conversion that sm_80 and AMD need."""
    pretended = mla._runtime.Device(*TARGETS[target])
    problem = make_problem(target, case, mla, device)
    devices = mla._runtime.device
    if device == "cuda" and devices.describe_device(problem.arguments["q"].device).shared_memory < 160 << 10:
        pytest.skip("this GPU has too little shared memory for other GPUs' tiles")
    if triton.knobs.runtime.override_arch and pretended.backend == "hip":
        pytest.skip("an override holds NVIDIA's binary to the pretended card's shared memory")
    monkeypatch.setattr(devices, "describe_device", lambda _: pretended)
    with taking("portable"), poisoned_allocations():
        results = problem.call(mla)
    assert judge(mla, problem, results) <= 1


@pytest.mark.parametrize("target", TARGETS)
def test_splits_only_fill_idle_multiprocessors(mla, target):
    device = mla._runtime.Device(*TARGETS[target])
    choose_splits = import_module(f"{mla.__name__}.latent.portable.tiles").choose_splits
    assert choose_splits(2, 2048, device) > 1
    for tile_count, keys in itertools.product([*range(1, 400), 24000, 65536], (0, 1, 2048, 1 << 20)):
        splits = choose_splits(tile_count, keys, device)
        assert splits == 1 or 1 < splits <= device.multiprocessors / tile_count
