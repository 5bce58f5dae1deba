"""What every case of every kernel must satisfy, on every path that this machine has."""

import pytest
import torch

from dropin.parity import bits
from dropin.paths import taking
from dropin.problem import compared_rows, judge, make_problem, poisoned_allocations

from .harness.discovery import each_case

LARGEST_COPIED_INPUT_BYTES = 64 << 20
REPEATS = 3


def run(kernel, problem, path):
    """Run with NaN in all fresh memory, and prove which path ran."""
    with taking(path) as taken, poisoned_allocations():
        results = problem.call(kernel)
    assert taken in problem.allowed_paths(path)
    return results


def run_within_scratch(kernel, problem, path):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = run(kernel, problem, path)
    scratch = torch.cuda.max_memory_allocated() - before - sum(result.nbytes for result in results)
    assert scratch <= problem.most_scratch_bytes
    return results


def assert_same_bits(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert torch.equal(bits(result), bits(wanted))


@each_case("PARITY", "GPU_PARITY")
def test_matches_reference(load_kernel, device, path, kernel_name, case_name, case):
    kernel = load_kernel(kernel_name)
    problem = make_problem(case_name, case, kernel, device)
    inputs = [tensor for name, tensor in problem.tensors().items() if name not in problem.scratch]
    inputs = [tensor for tensor in inputs if tensor.nbytes <= LARGEST_COPIED_INPUT_BYTES]
    originals = [tensor.clone() for tensor in inputs]

    results = (run_within_scratch if device == "cuda" else run)(kernel, problem, path)

    assert_same_bits(inputs, originals)
    judge(kernel, problem, results)
    # The interpreter runs programs one by one, so only a GPU can show a race.
    if device == "cuda":
        rows = compared_rows(problem, results)
        results = [result[rows] for result in results]
        for _ in range(REPEATS):
            assert_same_bits([result[rows] for result in run(kernel, problem, path)], results)


@pytest.mark.gpu
@each_case("REPLAYED")
def test_graph_replay_follows_new_inputs(load_kernel, device, path, kernel_name, case_name, case):
    """Capture also proves that a call neither synchronises nor leaves the current stream."""
    kernel = load_kernel(kernel_name)
    problem = make_problem(case_name, case, kernel, device)
    run(kernel, problem, path)
    graph = torch.cuda.CUDAGraph()
    with taking(path), torch.cuda.graph(graph):
        results = problem.call(kernel)

    for draw in (1, 2):
        for name, tensor in make_problem(case_name, case, kernel, device, draw).tensors().items():
            bits(problem.arguments[name]).copy_(bits(tensor))
        for result in results:
            bits(result).fill_(-1 if result.element_size() > 1 else 0xFF)
        graph.replay()
        judge(kernel, problem, results)
        assert_same_bits(results, run(kernel, problem, path))


@each_case("TRACED")
@pytest.mark.slow
def test_compiles_to_one_graph(load_kernel, compile_whole, device, path, kernel_name, case_name, case):
    kernel = load_kernel(kernel_name)
    problem = make_problem(case_name, case, kernel, device)
    compiled = compile_whole(getattr(kernel, problem.function))

    with taking(path):
        results = problem.call_function(compiled)

    assert_same_bits(results, run(kernel, problem, path))
