"""The checks that nothing was launched, and of which path ran, mean something only if they see every launch."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from dropin.paths import taking, watching_launches
from dropin.problem import make_problem

from .harness.discovery import each_case
from .test_parity import assert_same_bits


def launched_by_interpreter(call):
    from triton.runtime.interpreter import InterpretedFunction

    with mock.patch.object(InterpretedFunction, "run", autospec=True) as run:
        call()
    return [each.args[0].__name__ for each in run.call_args_list]


def launched_on_gpu(call):
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        call()
        torch.cuda.synchronize()
    events = sorted(profiler.events(), key=lambda event: event.time_range.start)
    names = [event.name for event in events if event.device_type == torch.autograd.DeviceType.CUDA]
    # torch's own have C++ signatures, and cuBLAS's begin with these.
    return [name for name in names if name.isidentifier() and not name.startswith(("nvjet", "sm80", "sm90", "cutlass"))]


@each_case("PROBED")
def test_watchers_see_every_launch(load_kernel, device, path, kernel_name, case_name, case):
    kernel = load_kernel(kernel_name)
    problem = make_problem(case_name, case, kernel, device)
    kernel._runtime.operation.forget_plans()
    spy = launched_on_gpu if device == "cuda" else launched_by_interpreter
    for _ in ("planning", "planned"):
        watched = []
        with taking(path), watching_launches(watched.append):
            launched = spy(lambda: problem.call(kernel))
        assert launched and sorted(launched) == sorted(launch.name for launch in watched)


@each_case("PROBED")
def test_a_watcher_stops_a_call_before_it_writes(load_kernel, device, kernel_name, case_name, case):
    kernel = load_kernel(kernel_name)
    problem = make_problem(case_name, case, kernel, device)
    originals = [tensor.clone() for tensor in problem.tensors().values()]
    with watching_launches(mock.Mock(side_effect=InterruptedError)), pytest.raises(InterruptedError):
        problem.forward(kernel)()
    assert_same_bits(problem.tensors().values(), originals)


@pytest.mark.gpu
@each_case("PROBED")
def test_a_call_may_be_a_threads_first_cuda_work(load_kernel, device, path, kernel_name, case_name, case):
    """Memory comes from the allocator's cache, so nothing before the call gives the thread a context."""
    kernel = load_kernel(kernel_name)
    warm, fresh = (make_problem(case_name, case, kernel, device, draw) for draw in (0, 1))
    with taking(path):
        warm.forward(kernel)()
        with ThreadPoolExecutor(1) as thread:
            thread.submit(fresh.forward(kernel)).result()
        torch.cuda.synchronize()


@each_case("PROBED")
def test_explain_names_the_path_and_launches_nothing(load_kernel, device, path, kernel_name, case_name, case):
    kernel = load_kernel(kernel_name)
    problem = make_problem(case_name, case, kernel, device)
    launches = []
    with taking(path), watching_launches(launches.append):
        choices = kernel.explain(problem.call, kernel)
    assert choices and not launches
    chosen = {choice.path for choice in choices if choice.declined or choice.path != "portable"}
    assert chosen in problem.allowed_paths(path)
    if path == "portable":
        assert {reason for choice in choices for reason in choice.declined.values()} <= {"DROPIN_BACKEND is 'portable'"}
