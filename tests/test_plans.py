"""Planning once and launching directly, in the `_runtime` that every kernel shares."""

import gc
import itertools
import math
import os
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from dropin.project import kernel_names

from .harness.processes import output_of
from .harness.toy import Call, toy_operation


@pytest.fixture(params=["TensorGuards", "Python"])
def runtime(load_kernel, request, monkeypatch):
    if request.param == "Python":
        monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    return load_kernel(kernel_names()[0])._runtime


@pytest.fixture
def planned():
    return []


@pytest.fixture
def toy(runtime, planned):
    operation = toy_operation(runtime, planned)
    return lambda x, y, factor=2.0: operation(Call(x, y, factor))


@pytest.fixture
def x(device):
    return torch.randn(40, 8, device=device)


def test_growing_sizes_share_a_plan(toy, planned, x):
    for rows in range(2, 20):
        first, second = x[:rows], x[20 : 20 + rows]
        assert torch.equal(toy(first, second), (-(first + second) * 2).T)
    assert len(planned) == 1


def test_a_growing_float_shares_a_plan_and_is_still_checked(runtime, planned, x):
    operation = toy_operation(runtime, planned, growing=("factor",))
    for factor in (2.0, -0.5, 0.0):
        assert torch.equal(operation(Call(x[:2], x[:2], factor)), (-2 * x[:2] * factor).T)
    assert len(planned) == 1
    for factor in (math.nan, math.inf, -math.inf):
        with pytest.raises(ValueError, match=f"factor must be finite, got {factor}"):
            operation(Call(x[:2], x[:2], factor))


def test_a_product_of_growing_floats_is_computed_at_each_call(runtime, x):
    def plan(plan, call):
        square = 0.5 * call.factor * call.factor
        return square, square > 2

    operation = runtime.Operation(Call, plan, growing=("factor",))
    results = [operation(Call(x, x, factor)) for factor in (1.0, -2.0, 3.0, 4.0)]
    assert results == [(0.5, False), (2.0, False), (4.5, True), (8.0, True)]


def test_another_layout_constant_or_setting_plans_again(toy, planned, x, monkeypatch):
    shifted = x.flatten()[1:33].view(4, 8)
    for first, factor in ((x[:4], 2.0), (x[:4], 2), (x[:4], 3.0), (x[:8:2], 2.0), (shifted, 2.0)) * 2:
        assert torch.equal(toy(first, x[:4], factor), (-(first + x[:4]) * factor).T)
    count = len(planned)
    assert count in (4, 5)  # only a compiled binary cares that a stride of 16 is not 8
    monkeypatch.setenv("DROPIN_BACKEND", "portable")
    toy(x[:4], x[:4])
    assert len(planned) == count + 1


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda y: y[:3], r"y must have shape \[4, 8\], got \[3, 8\]"),
        (lambda y: y[:, :4], r"y must have shape \[4, 8\], got \[4, 4\]"),
        (lambda y: y.T.contiguous().T, "y must be contiguous in its last dimension"),
        (lambda y: y.view(torch.int32), "y must be torch.float32"),
        (lambda y: y.to("meta"), "y must be on"),
        (lambda y: y.tolist(), "y must be a tensor, got list"),
    ],
)
def test_a_bad_call_is_refused_after_a_good_one(toy, x, spoil, message):
    toy(x[:4], x[:4])
    with pytest.raises((TypeError, ValueError), match=message):
        toy(x[:4], spoil(x[:4]))


@pytest.mark.parametrize("factor", [math.nan, math.inf, torch.tensor(2.0), "2"])
def test_a_bad_number_is_refused_after_a_good_one(toy, x, factor):
    toy(x, x)
    with pytest.raises((TypeError, ValueError), match=r"factor must be .* got (nan|inf|tensor\(2.\)|'2')"):
        toy(x, x, factor)


class Marked(torch.Tensor):
    pass


def test_torch_sees_the_calls_that_it_must(toy, x):
    toy(x, x)
    for mode in (FlopCounterMode(display=False), BaseTorchFunctionMode()):
        with mode:
            assert toy(x, x) == "traced"
    fake = FakeTensorMode().from_tensor(x)
    for other in (fake, x.to("meta"), x.as_subclass(Marked), x.clone().requires_grad_(), x._neg_view()):
        assert toy(other, other) == "traced"
    routes = []
    torch.vmap(lambda rows: routes.append(toy(rows, rows)) or rows)(x[None])
    assert routes == ["traced"]


def test_a_default_device_hides_no_subclass(runtime, x, device):
    operation = runtime.Operation(Call, None, lambda call: call.x + 1)
    with torch.device(device):
        assert type(operation(Call(x.as_subclass(Marked), None, None))) is Marked


def test_numpy_scalars_are_planned_for(runtime, x):
    operation = runtime.Operation(Call, lambda _, call: (bool(call.y), float(call.factor)), lambda _: "traced")
    for flag, factor in itertools.product((False, True), (0.5, 2.0)):
        assert operation(Call(x, np.bool_(flag), np.float32(factor))) == (flag, factor)


def test_inference_goes_straight_to_the_plan(toy, x, device):
    weight, expected = torch.nn.Parameter(x), toy(x, x)
    for mode in (torch.no_grad(), torch.inference_mode()):
        with mode, torch.device(device):
            assert torch.equal(toy(weight, x), expected)


def test_plans_are_bounded_and_keep_no_tensor(runtime, planned, x, monkeypatch):
    monkeypatch.setattr(runtime.operation, "MOST_PLANS_FOR_A_KEY", 3)
    operation, rows = toy_operation(runtime, planned), x[:2].clone()
    results = [operation(Call(rows, rows, float(factor))) for factor in range(5)]
    assert [len(runs) for runs in operation._runs.values()] == [3]
    alive = [weakref.ref(each) for tensor in (rows, *results) for each in (tensor, tensor.untyped_storage())]
    gc.disable()  # a cycle would hold memory until the next collection
    try:
        del rows, results
        if not x.is_cuda:
            gc.collect()  # the interpreter makes cycles of its own
        assert [reference() for reference in alive] == [None] * len(alive)
    finally:
        gc.enable()


def test_keys_are_bounded(runtime, x, monkeypatch):
    monkeypatch.setattr(runtime.operation, "MOST_KEYS", 3)
    operation = runtime.Operation(Call, lambda _, call: call.x.shape[0])
    assert [operation(Call(x[:rows], None, None)) for rows in range(5)] == list(range(5))
    assert len(operation._runs) == 3


def test_one_tensor_may_be_two_arguments(toy, x):
    first, second = x[:4], x[4:8]
    for pair in ((first, first), (first, second), (second, second)) * 2:
        assert torch.equal(toy(*pair), (-(pair[0] + pair[1]) * 2).T)
    with pytest.raises(ValueError, match="y must have shape"):
        toy(first, x[:3])


def test_a_plan_made_without_gradients_does_not_lose_them(toy, x):
    weight = torch.nn.Parameter(x)
    with torch.no_grad():
        assert toy(weight, x).shape == (8, 40)
    assert toy(weight, x) == "traced"


def test_threads_share_the_cache_while_it_evicts(runtime, planned, x, monkeypatch):
    monkeypatch.setattr(runtime.operation, "MOST_PLANS_FOR_A_KEY", 4)
    operation = toy_operation(runtime, planned)

    def serve(seed):
        draw = random.Random(seed)
        for _ in range(60):
            # With no rows, nothing enters the interpreter, which is not safe under threads.
            rows, factor = draw.randrange(9) * x.is_cuda, float(draw.randrange(8))
            assert torch.equal(operation(Call(x[:rows], x[:rows], factor)), (-2 * x[:rows] * factor).T)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(serve, range(4)))
    assert [len(runs) for runs in operation._runs.values()] == [4]


def test_a_guard_admits_only_sizes_that_decide_alike(runtime):
    def decide(n, m):
        tiles = runtime.cdiv(n, 16) if n > m else runtime.next_power_of_2(m)
        return min(tiles, 3) * m - (n % 5 or 7) + len(range(m // 8)) - -n + max(n - 30, 0) + (n < 50)

    for n, m in itertools.product(range(0, 70, 9), repeat=2):
        guards = runtime.sizes.Guards()
        result = decide(runtime.sizes.Size(n, "n", guards, may_be_negative=False), runtime.sizes.Size(m, "m", guards))
        source = f"lambda n, m: ({' and '.join(guards.conditions.values())}, {runtime.sizes.expression(result)})"
        replay = eval(source)
        assert replay(n, m) == (True, decide(n, m))
        for other in itertools.product(range(70), repeat=2):
            admitted, value = replay(*other)
            assert not admitted or value == decide(*other)


VIEWS = [
    lambda x: x[1:, ..., :4],
    lambda x: x[None, :, 2],
    lambda x: x[:, 1:99].mT,
    lambda x: x[:, :, :4].view(-1, 2, 2),
    lambda x: x[:, :2].reshape(-1, 8),
    lambda x: x[:, :2].view(3, 16),
    lambda x: x.permute(2, 0, 1).reshape(2, 4, 12),
    lambda x: x.transpose(0, 1).contiguous(),
    lambda x: x[1].view(torch.int16)[:, 2:],
    lambda x: x[:0].reshape(0, 32),
    lambda x: x.to(dtype=torch.float64)[1:],
    lambda x: x.new_full((2, 3), 7).mT,
    lambda x: x.split([1, 4, 3], dim=-1)[1],
]


@pytest.mark.parametrize("growing", [(), ("x",)])
@pytest.mark.parametrize("view", VIEWS)
def test_operands_view_as_tensors_do(runtime, device, view, growing):
    operation = runtime.Operation(Call, lambda _, call: view(call.x), growing=growing)
    for _ in range(2):
        x = torch.randn(4, 4, 8, device=device)[1:]
        assert torch.equal(operation.run(Call(x, None, None)), view(x))


@pytest.mark.parametrize(("start", "step", "is_copied"), [(0, 1, False), (1, 1, True), (0, 2, True)])
def test_packing_copies_only_what_is_strided_or_unaligned(runtime, device, start, step, is_copied):
    x = torch.randn(16, device=device)[start::step]
    result = runtime.Operation(Call, lambda _, call: runtime.packed(call.x)).run(Call(x, None, None))
    assert torch.equal(result, x) and result.is_contiguous() and result.data_ptr() % 16 == 0
    assert (result is not x) == is_copied


@pytest.mark.host
@pytest.mark.parametrize("version", ["tested", "untested"])
def test_tritons_launcher_gets_each_argument(version):
    output_of("-m", "tests.harness.launch_directly", version, environment=os.environ | {"TRITON_INTERPRET": "0"})
