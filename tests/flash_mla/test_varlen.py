"""Variable-length attention beside its parity cases: routes, plans, `lse`'s gradient and refusals."""

import math

import numpy
import pytest
import torch

from dropin.paths import recording_paths, taking
from dropin.problem import OUTPUT_GRADIENT, judge, make_problem
from dropin.suites.flash_mla.varlen import Varlen

from ..harness.targets import TARGETS
from ..test_parity import assert_same_bits

PACKINGS = {"": "SEPARATE", "kvpacked": "KV_PACKED", "qkvpacked": "QKV_PACKED"}


@pytest.mark.parametrize("packing", PACKINGS)
def test_batches_of_other_lengths_and_scales_share_a_plan(mla, device, path, monkeypatch, fresh_plans, packing):
    operation = getattr(mla.varlen.op, PACKINGS[packing])
    monkeypatch.setattr(operation, "_trace", lambda _: pytest.fail("the call was traced"))
    for lengths, scale in (([(5, 5)], 0.1), ([(3, 3), (16, 16), (2, 2)], -0.2)):
        case = Varlen(lengths, 2, 2, packing=packing, scale=scale, gradients=False)
        problem = make_problem("batches", case, mla, device)
        if packing:
            problem.arguments["head_dim_qk"] = numpy.int64(128)
        with taking(path):
            out, lse = problem.call(mla)
        judge(mla, problem, [out, lse])
        assert lse.stride() == (1, len(out))
    assert [len(runs) for runs in operation._runs.values()] == [1]


def test_a_loss_on_lse_alone_on_a_case_worked_by_hand(mla, device, path):
    """Scores ln 3 and 0 give weights 3/4 and 1/4. The first query sees no key, and the second only the first."""
    with torch.device(device):
        q, k = torch.zeros(3, 1, 128, dtype=torch.bfloat16), torch.zeros(2, 1, 128, dtype=torch.bfloat16)
        q[..., 0], k[0, 0, 0], k[1, 0, 1] = 1, 1, 2
        offsets = torch.tensor([[0, 3], [0, 2]], dtype=torch.int32)
    for api in (mla, mla.reference):
        leaves = [x.clone().requires_grad_() for x in (q, k, k)]
        with taking(path):
            _, lse = api.flash_attn_varlen_func(*leaves, *offsets, 3, 2, softmax_scale=math.log(3), causal=True)
            dq, dk, dv = (
                x.float() / math.log(3) for x in torch.autograd.grad(lse.sum(), leaves, materialize_grads=True)
            )
        assert dq[:, 0, :2].flatten().tolist() == pytest.approx([0, 0, 1, 0, 0.75, 0.5], rel=2**-7)
        assert dk[:, 0, :2].flatten().tolist() == pytest.approx([1.75, 0, 0.25, 0], rel=2**-7)
        assert not dv.any()


@pytest.mark.slow
def test_saved_tensors_may_come_back_with_other_strides(mla, device, path):
    problem = make_problem("offloaded", Varlen([(5, 7)], heads=2), mla, device)
    with taking(path):
        expected = problem.call(mla)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.contiguous(), lambda x: x):
            assert_same_bits(problem.call(mla), expected)


def test_hopper_says_why_it_declines(mla, device, monkeypatch, fresh_plans):
    problem = make_problem("declined", Varlen([(2, 0)]), mla, device)
    monkeypatch.setattr(mla._runtime.device, "describe_device", lambda _: mla._runtime.Device(*TARGETS["sm_90"]))
    with taking("hopper"):
        [choice] = mla.explain(problem.forward(mla))
    assert choice.path == "portable" and choice.declined["hopper"] == "k has no tokens"


def test_broadcast_values_give_what_their_copy_does(mla, device, path):
    problem = make_problem("broadcast", Varlen([(5, 7)], 2, 2, dims=(32, 32)), mla, device)
    values = problem.arguments["v"][:1].expand(7, 2, 32)
    with taking(path):
        assert_same_bits(problem.call(mla, v=values), problem.call(mla, v=values.contiguous()))


def test_a_sequence_of_nan_spoils_no_other(mla, device, path):
    problem = make_problem("neighbours", Varlen([(5, 5)] * 3, 2, 1, dims=(32, 32)), mla, device)
    with taking(path):
        expected = problem.call(mla)
        for name in ("q", "k", "v", OUTPUT_GRADIENT):
            problem.arguments[name][5:10] = math.nan
        results = problem.call(mla)
    for others in (slice(5), slice(10, None)):
        assert_same_bits([x[others] for x in results], [x[others] for x in expected])


def small_problem(mla, device, packing):
    return make_problem("small", Varlen([(3, 3)], causal=False, packing=packing, gradients=False), mla, device)


@pytest.mark.parametrize("packing", PACKINGS)
def test_bad_options_are_refused_by_name_after_a_good_call(mla, device, packing):
    problem = small_problem(mla, device, packing)
    problem.call(mla, softmax_scale=0.5)
    many = torch.zeros(2, device=device)
    faults = [("softmax_scale", scale, ValueError, f"finite, got {scale}") for scale in (math.nan, math.inf, -math.inf)]
    faults += [
        (name, many, TypeError, r"True or False, got .* \[2\]") for name in ("causal", "deterministic", "is_varlen")
    ]
    faults += [("softmax_scale", -1e39, ValueError, "at most .* got -1e")]
    faults += [("dropout_p", value, ValueError, "0, got") for value in (many, math.nan)]
    for name, value, error, message in faults:
        with recording_paths() as taken, pytest.raises(error, match=f"^{name} must be {message}"):
            problem.call(mla, **{name: value})
        assert not taken


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_one_element_flag_is_honoured_and_the_hints_change_nothing(mla, device, packing):
    problem = small_problem(mla, device, packing)
    hints = {name: 1 for name in problem.arguments if name.startswith("max_seqlen")}
    results = problem.call(mla, causal=torch.tensor([True]), deterministic=True, is_varlen=False, **hints)
    problem.arguments["causal"] = True
    judge(mla, problem, results)
