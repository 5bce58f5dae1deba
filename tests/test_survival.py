"""What a server does to every kernel's calls. Graph replay and static compilation are in test_parity.py."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from dropin.paths import taking
from dropin.problem import make_problem
from dropin.project import kernel_names

from .harness.discovery import cases_of, each_case
from .test_parity import assert_same_bits, run

REPEATS = 200
MOST_VARIANTS = 8
MOST_PLANS = 8  # in 130 steps of a decode loop


class RecordingOps(TorchDispatchMode):
    """Keeps the first call of each op in a namespace, with its arguments as they were before it."""

    def __init__(self, namespace):
        super().__init__()
        self.namespace, self.calls = namespace, {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == self.namespace and op not in self.calls:
            self.calls[op] = tree_map_only(torch.Tensor, _copy, (args, kwargs or {}))
        return op(*args, **kwargs or {})


def _copy(tensor):
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    copy.set_(tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride())
    return copy.requires_grad_(tensor.requires_grad)


@each_case("TRACED")
@pytest.mark.slow
def test_ops_pass_opcheck(load_kernel, monkeypatch, device, path, kernel_name, case_name, case):
    # Some cases give NaN on purpose, which opcheck would count as a difference between two runs.
    monkeypatch.setattr(torch.testing, "assert_close", partial(torch.testing.assert_close, equal_nan=True))
    kernel = load_kernel(kernel_name)
    problem = make_problem(case_name, case, kernel, device)
    with taking(path):
        with RecordingOps(kernel._ops.ops.name) as recorded:
            problem.call(kernel)
        assert recorded.calls
        for op, (args, kwargs) in recorded.calls.items():
            torch.library.opcheck(op, args, kwargs)


@pytest.mark.parametrize("kernel_name", kernel_names())
@pytest.mark.slow
def test_opcheck_meets_every_op(load_kernel, device, kernel_name):
    kernel, cases = load_kernel(kernel_name), cases_of(kernel_name)
    namespace = kernel._ops.ops.name
    with RecordingOps(namespace) as recorded:
        for name in cases.TRACED:
            make_problem(name, cases.PARITY[name], kernel, device).call(kernel)
    registered = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith(f"{namespace}::")]
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    opaque = {name for name in registered if not has_kernel(name, "CompositeImplicitAutograd")}
    assert opaque - {op.name() for op in recorded.calls} == set()


@each_case("TRACED")
@pytest.mark.slow
def test_compiles_with_dynamic_sizes(load_kernel, compile_whole, device, path, kernel_name, case_name, case):
    kernel = load_kernel(kernel_name)
    problem = make_problem(case_name, case, kernel, device)
    with taking(path):
        results = problem.call_function(compile_whole(getattr(kernel, problem.function), dynamic=True))
    assert_same_bits(results, run(kernel, problem, path))


@pytest.mark.host
@pytest.mark.parametrize("kernel_name", kernel_names())
def test_changing_sizes_need_few_variants_and_plans(output_of_fork, kernel_name):
    output = output_of_fork("tests.harness.sweep", kernel_name)
    report, cases = json.loads(output.splitlines()[-1]), cases_of(kernel_name)
    for kind, table, most in (("variants", cases.BATCHED, MOST_VARIANTS), ("plans", cases.GROWING, MOST_PLANS)):
        assert {name.split("/")[0] for name in report[kind]} == set(table)
        assert {name: count for name, count in report[kind].items() if count > most} == {}


@pytest.mark.gpu
@each_case("REPLAYED")
def test_many_repeats_give_the_same_bits(load_kernel, device, path, kernel_name, case_name, case):
    kernel = load_kernel(kernel_name)
    problem = make_problem(case_name, case, kernel, device)
    expected = run(kernel, problem, path)
    with taking(path):
        for _ in range(REPEATS):
            assert_same_bits(problem.call(kernel), expected)


@pytest.mark.gpu
@each_case("REPLAYED")
def test_two_threads_on_side_streams(load_kernel, device, path, kernel_name, case_name, case):
    """Each has its own inputs, so scratch that they shared would show."""
    kernel = load_kernel(kernel_name)
    problems = [make_problem(case_name, case, kernel, device, draw) for draw in (0, 1)]
    expected = [run(kernel, problem, path) for problem in problems]
    torch.cuda.synchronize()
    together = threading.Barrier(2)

    def serve(problem, wanted):
        with torch.cuda.stream(torch.cuda.Stream()):
            together.wait(timeout=60)
            for results in [problem.call(kernel) for _ in range(5)]:
                assert_same_bits(results, wanted)

    with taking(path), ThreadPoolExecutor(2) as threads:
        list(threads.map(serve, problems, expected))
