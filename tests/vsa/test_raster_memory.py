"""Training through `video_attention` works on a group of heads at a time, which bounds its memory."""

import math

import pytest
import torch

from dropin.paths import taking, watching_launches
from dropin.problem import judge, poisoned_allocations
from dropin.suites.vsa.cases import Raster
from dropin.timing import peak_memory

GRID, SPARSITY = (81, 30, 52), 0.8
# In units of q, with the output and the gradients, and without the inputs. Dense attention takes 6.
MOST_MEMORY = 9


def training_step(vsa, heads, is_gated, make):
    shape = (1, heads, math.prod(GRID), 128)
    grad, *leaves = (make(shape, dtype=torch.bfloat16) for _ in range(4 + is_gated))
    q, k, v, *gate = (x.requires_grad_() for x in leaves)
    return q, lambda: torch.autograd.grad(vsa.video_attention(q, k, v, GRID, SPARSITY, *gate), leaves, grad)


@pytest.mark.parametrize(
    ("case", "free_bytes", "groups"),
    [
        (Raster((1, 2, 3), 0.5, heads=3), 140_000, 2),
        (Raster((1, 2, 5), 0.5, batch=2, gate="none"), 0, 2),
        pytest.param(Raster((9, 14, 13), 0.8, batch=3, heads=3, strides="strided"), 7 << 20, 5, marks=pytest.mark.gpu),
        pytest.param(Raster((9, 14, 13), 0.8, heads=3, gate="none"), 0, 3, marks=pytest.mark.gpu),
    ],
)
def test_groups_of_heads(vsa, draw, path, monkeypatch, fresh_plans, case, free_bytes, groups):
    monkeypatch.setattr(vsa.video.raster_gradients, "FREE_SCRATCH_BYTES", free_bytes)
    problem, launches = draw(case), []
    with taking(path), poisoned_allocations(), watching_launches(launches.append):
        results = problem.call(vsa)
    judge(vsa, problem, results)
    assert [launch.name for launch in launches].count("prepare_tiles") == groups


@pytest.mark.parametrize(("heads", "is_gated"), [(2, False), (3, True), (4, True)])
def test_planned_memory(vsa, device, monkeypatch, fresh_plans, heads, is_gated):
    """Nothing runs, and so no memory is touched."""
    replay, plans = vsa._runtime.replay, []

    def only_allocate(plan, call):
        plans.append(plan)
        return replay._Writer(plan, by_address=False).function(call, [], replay._allocator(plan, torch.empty_strided))

    monkeypatch.setattr(vsa._runtime.operation, "runner", only_allocate)
    with torch.device(device):
        q, step = training_step(vsa, heads, is_gated, torch.empty)
    step()

    forward, backward = (sum(x.buffer.nbytes for x in plan.allocated) for plan in plans)
    kept = sum(x.buffer.nbytes for x in plans[0].results[:-1])
    assert max(forward, kept + backward) < MOST_MEMORY * q.nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("is_gated", [False, True], ids=["no-gate", "gate"])
def test_measured_memory(vsa, device, path, is_gated):
    with torch.device(device):
        q, step = training_step(vsa, 12, is_gated, torch.randn)
    with taking(path):
        step()  # cuBLAS keeps the workspace of its first call
        peak = peak_memory(step) / q.nbytes
    print(f"training on {GRID}, {'with' if is_gated else 'without'} a gate, peaks at {peak:.2f} times q")
    assert peak < MOST_MEMORY
