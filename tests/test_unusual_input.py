"""Every public function meets empty, strided, huge and wrong tensors, one argument at a time."""

import inspect
import re
from dataclasses import replace
from functools import partial

import pytest
import torch

from dropin.parity import bits
from dropin.paths import taking, watching_launches
from dropin.problem import OUTPUT_GRADIENT, judge, make_problem
from dropin.project import kernel_names

from .harness.discovery import cases_of, each_case
from .harness.layouts import spaced, stretched
from .test_parity import assert_same_bits, run

EMPTY = [(kernel, name) for kernel in kernel_names() for name in cases_of(kernel).BATCHED]


def operands(problem):
    """Scratch is left out: its layout is fixed by upstream."""
    return [(name, tensor) for name, tensor in problem.tensors().items() if name not in problem.scratch]


@pytest.mark.parametrize("kernel_name", kernel_names())
def test_every_function_is_probed(load_kernel, device, kernel_name):
    kernel, cases = load_kernel(kernel_name), cases_of(kernel_name)
    exported = {name for name in kernel.__all__ if inspect.isfunction(getattr(kernel, name))} - {"explain", "warm_up"}
    probed = {make_problem(name, case, kernel, device).function for name, case in cases.PROBED.items()}
    assert exported - probed == set(cases.UNPROBED)


@pytest.mark.parametrize(("kernel_name", "case_name"), EMPTY)
def test_an_empty_batch(load_kernel, device, path, kernel_name, case_name):
    kernel = load_kernel(kernel_name)
    problem = make_problem(case_name, cases_of(kernel_name).BATCHED[case_name](0), kernel, device)
    with taking(path):
        judge(kernel, problem, problem.call(kernel))


def assert_right_or_refused(kernel, problem, path, views):
    """`views` yields an argument's name, and its values in another layout. Returns whether each was refused."""
    expected = run(kernel, problem, path)
    judge(kernel, problem, expected)
    refusals = []
    for name, view in views:
        note = f"{name} with strides {view.stride()}"
        try:
            with taking(path):
                results = replace(problem, arguments=problem.arguments | {name: view}).call(kernel)
        except ValueError as error:
            assert name in str(error) and "strides" in str(error), note
            refusals.append(True)
            continue
        refusals.append(False)
        # Another layout may take another path, and so round differently.
        if not all(torch.equal(bits(result), bits(wanted)) for result, wanted in zip(results, expected, strict=True)):
            print(note)  # shown if the next line fails
            judge(kernel, problem, results)
        del view, results
    return refusals


def spaced_views(problem):
    for name, tensor in operands(problem):
        dims = range(tensor.ndim)
        for spaced_dims in dict.fromkeys(filter(None, [dims[:1], dims[:-1], dims[-1:]])):
            yield name, spaced(tensor, spaced_dims)


@pytest.mark.gpu
@each_case("PROBED")
def test_any_strides_are_followed_or_refused(load_kernel, device, path, kernel_name, case_name, case):
    kernel = load_kernel(kernel_name)
    problem = make_problem(case_name, case, kernel, device)
    refusals = assert_right_or_refused(kernel, problem, path, spaced_views(problem))
    assert all(refusals) == (problem.function in cases_of(kernel_name).CONTIGUOUS_ONLY)


@each_case("PROBED")
def test_not_every_layout_is_refused(load_kernel, device, kernel_name, case_name, case):
    """Only planned, since the interpreter would take minutes to run them all."""
    kernel, refusals = load_kernel(kernel_name), []
    problem = make_problem(case_name, case, kernel, device)
    for name, view in spaced_views(problem):
        try:
            refusals.append(
                not kernel.explain(replace(problem, arguments=problem.arguments | {name: view}).call, kernel)
            )
        except ValueError as error:
            assert name in str(error) and "strides" in str(error)
            refusals.append(True)
    assert all(refusals) == (problem.function in cases_of(kernel_name).CONTIGUOUS_ONLY)


@pytest.mark.gpu
@each_case("PROBED")
def test_offsets_past_32_bits(load_kernel, device, path, kernel_name, case_name, case):
    kernel = load_kernel(kernel_name)
    problem = make_problem(case_name, case, kernel, device)

    def views():
        for name, tensor in operands(problem):
            # Nothing of 64 bits is that large in practice, and it would take 16 GiB.
            for dim in range(tensor.ndim - 1 if tensor.element_size() < 8 else 0):
                if tensor.shape[dim] > 1:
                    yield name, stretched(tensor, dim)

    assert_right_or_refused(kernel, problem, path, views())


def faults(tensor):
    """Each way to get a tensor wrong. A number is a dimension that is one short."""
    yield "dtype", tensor.new_zeros(tensor.shape, dtype=torch.complex64)
    yield "device", tensor.to("meta")  # which is valid for a call's only tensor, and is then traced
    yield "rank", tensor[None, ..., None]
    for dim, size in enumerate(tensor.shape):
        if size > 1:
            yield dim, tensor.narrow(dim, 0, size - 1).clone()


def refuse_launch(name, fault, _launch):
    pytest.fail(f"{name}:{fault} reached a launch")


@each_case("PROBED")
def test_a_wrong_tensor_is_refused_before_any_launch(load_kernel, device, kernel_name, case_name, case):
    kernel = load_kernel(kernel_name)
    problem = make_problem(case_name, case, kernel, device)
    arguments = {name: value for name, value in problem.arguments.items() if name != OUTPUT_GRADIENT}
    tensors = {name: tensor for name, tensor in problem.tensors().items() if name in arguments}
    # A good call comes first, so that each bad one meets its plan.
    problem.forward(kernel)()
    originals = [tensor.clone() for tensor in tensors.values()]
    accepted = cases_of(kernel_name).ACCEPTED.get(problem.function, "").split()

    for name, tensor in tensors.items():
        for fault, wrong in faults(tensor):
            if f"{name}:{fault}" in accepted:
                continue
            with (
                watching_launches(partial(refuse_launch, name, fault)),
                pytest.raises((TypeError, ValueError)) as error,
            ):
                getattr(kernel, problem.function)(**arguments | {name: wrong})
            # Of two tensors that disagree, either may be named.
            words = set(re.findall(r"\w+", str(error.value)))
            assert words & set(arguments) and "got" in words, error.value
            assert {"dtype": "complex64", "device": "meta"}.get(fault, "got") in words, error.value

    assert_same_bits(tensors.values(), originals)
