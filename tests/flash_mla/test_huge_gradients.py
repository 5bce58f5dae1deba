"""Results and gradients past 2^31 elements. A small call is moved to the far end of a huge one, and must not change."""

import pytest
import torch

from dropin.paths import taking
from dropin.problem import OUTPUT_GRADIENT, make_problem
from dropin.suites.flash_mla.varlen import Varlen

from .shorthands import trained

pytestmark = pytest.mark.gpu


def at_the_far_end(x, lead):
    far = x.new_zeros(lead + len(x), *x.shape[1:])
    far[lead:] = x
    return far


@pytest.mark.parametrize(("side", "names"), [("qo", ("q", OUTPUT_GRADIENT)), ("kv", ("k", "v"))])
def test_varlen(mla, path, side, names):
    # Too long for shorter steps, and with too many tiles for parts, so both calls round alike.
    problem = make_problem("huge", Varlen([(1100, 1100)], 32, 32), mla, "cuda")
    lead, arguments = 2**31 // (32 * 128), problem.arguments
    # The two are one tensor, to halve their memory.
    arguments[names[1]] = arguments[names[0]]
    far = dict.fromkeys(names, at_the_far_end(arguments[names[0]], lead))
    far[f"cu_seqlens_{side}"] = arguments[f"cu_seqlens_{side}"] + lead
    with taking(path) as taken:
        expected, results = problem.call(mla), problem.call(mla, **far)
    assert taken == {path}
    for name, result, wanted in zip(problem.outputs, results, expected, strict=True):
        assert torch.equal(result[-len(wanted) :], wanted), name


def test_sparse_queries(mla, path):
    problem = make_problem("huge", trained(1, 128, 512, 64, s_kv=99, invalid=False), mla, "cuda")
    problem.differentiated, tokens = ("q", "kv"), 2**31 // (128 * 512) + 2
    q, grad, indices = (problem.arguments[name] for name in ("q", OUTPUT_GRADIENT, "indices"))
    far = {"q": q.expand(tokens, -1, -1), OUTPUT_GRADIENT: at_the_far_end(grad, tokens - 1)}
    with taking(path) as taken:
        expected, results = problem.call(mla), problem.call(mla, **far, indices=indices.expand(tokens, -1, -1))
    assert taken in problem.allowed_paths(path)
    for result, wanted in zip(results, expected, strict=True):
        assert (result[-len(wanted) :] - wanted).float().norm() < 4e-3 * wanted.float().norm()


def test_sparse_keys(mla, path):
    problem = make_problem("huge", trained(2, 128, 512, 64, s_kv=99, invalid=False), mla, "cuda")
    problem.differentiated, lead = ("kv",), 2**31 // 512
    kv, indices = problem.arguments["kv"], problem.arguments["indices"]
    # Every key is the same row, which leaves the memory to the gradient.
    key = kv[indices[0, 0, 0]]
    with taking(path) as taken:
        *_, expected = problem.call(mla, kv=key.expand(len(kv), -1, -1))
        *_, dkv = problem.call(mla, kv=key.expand(lead + len(kv), -1, -1), indices=indices + lead)
    assert taken in problem.allowed_paths(path)
    assert (dkv[lead:] - expected).float().norm() < 4e-3 * expected.float().norm()
    assert dkv[:lead].amin() == dkv[:lead].amax() == 0
