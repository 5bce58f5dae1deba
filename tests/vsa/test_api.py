"""The interface, and the promises that a comparison of one call with the reference does not show."""

import inspect
import math
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dropin.paths import taking, watching_launches
from dropin.problem import OUTPUT_GRADIENT, judge, poisoned_allocations
from dropin.suites.vsa.cases import QKV, Packed, Pool, Raster, Sparse, TopK
from dropin.timing import peak_memory

from . import cases

_BY_MAP = "q k v block_map variable_block_sizes"
_BY_INDICES = "q k v q2k_idx q2k_num variable_block_sizes"
_WHOLE = "q k v variable_block_sizes q_variable_block_sizes topk block_size=64 compress_attn_weight=None"
SIGNATURES = {
    "fused_block_mean": "x variable_block_sizes block_elements",
    "fused_topk_mask": "scores topk",
    "_map_to_index": "block_map",
    "block_sparse_attn": _BY_MAP,
    "block_sparse_attn_from_indices": _BY_INDICES,
    "block_sparse_attn_triton": _BY_INDICES,
    "block_sparse_attn_varlen": "q k v cu_seqlens_q cu_seqlens_kv q2k_idx_list q2k_num_list variable_block_sizes_list "
    "q_variable_block_sizes_list=None block_size=64",
    "video_sparse_attn": _WHOLE,
    "video_sparse_attn_bshd": _WHOLE,
    "video_sparse_self_attn": "q k v variable_block_sizes topk block_size compress_attn_weight=None",
}
# The least that the interpreter can be asked to do.
ONE_BLOCK = cases.sparse(sizes=(17,))
ONE_TILE = cases.video(sizes=(17,), q_sizes=(33,), topk=1)


def positional_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [str(p.replace(annotation=p.empty)) for p in parameters if p.kind != p.KEYWORD_ONLY]


def assert_equal(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


class RecordingOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        results = op(*arguments, **keywords or {})
        self.calls.append((op, arguments, results))
        return results


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures_are_fastvideos(vsa, name):
    assert positional_parameters(getattr(vsa, name)) == SIGNATURES[name].split()
    assert positional_parameters(getattr(vsa.reference, name)) == SIGNATURES[name].split()


@pytest.mark.parametrize("block", [128, 256])
@pytest.mark.parametrize("bshd", [False, True])
def test_large_blocks_take_both_spellings(vsa, draw, block, bshd):
    """Only planned: the same operands in the same launches give the same results."""
    problem = draw(cases.sparse(sizes=(65,), block=block, bshd=bshd, differentiated=()))
    function, given = getattr(vsa, problem.function), problem.arguments
    qkv, released = [given[name] for name in QKV], {name: given[name] for name in _BY_MAP.split()[3:]}
    logical = {f"logical_{name}_{block}": tensor for name, tensor in released.items()}
    with vsa._runtime.rehearsal.rehearsing() as plans:
        function(*qkv, *released.values())
        count = len(plans)
        function(*qkv, **released)
        function(*qkv, **logical)
    described = [[(x.dtype, x.shape) for x in plan.given] for plan in plans]
    assert count and described == described[:count] * 3
    for name, tensor in released.items():
        with pytest.raises(TypeError, match=f"{name} must be given once"):
            function(*qkv, **logical, **{name: tensor})
    with pytest.raises(TypeError, match="block_map must be a tensor, got NoneType"):
        function(*qkv)


def test_map_to_index(vsa, device):
    block_map = torch.tensor([[[0, 2, 0, -1], [0, 0, 0, 0], [1, 1, 1, 1]]], device=device)
    indices = torch.tensor([[[[1, 3, -1, -1], [-1] * 4, [0, 1, 2, 3]]]], dtype=torch.int32, device=device)
    expected = (indices, indices.new_tensor([[[2, 0, 4]]]))
    for api in (vsa, vsa.reference):
        assert_equal(api._map_to_index(block_map), expected)
        assert_equal(api._map_to_index(block_map[None].bool()), expected)


def test_repeated_and_stray_indices_are_skipped(vsa, device, draw):
    problem = draw(cases.sparse(selection=torch.int64, differentiated=()))

    def attend(indices, count, dtype):
        q2k_idx = torch.tensor([[[indices]]], dtype=dtype, device=device)
        return problem.call(vsa, q2k_idx=q2k_idx, q2k_num=q2k_idx.new_full((1, 1, 1), count))

    # In 32 bits, the last would be block 1.
    assert_equal(attend([2, -1, 2, 3, 0, 2**32 + 1], 99, torch.int64), attend([0, 2, 1], 2, torch.uint8))


def test_sizes_may_be_any_integers_anywhere(vsa, draw):
    problem = draw(Pool((64, 17), heads=1))
    sizes = torch.tensor([64, 0, 17, 0], dtype=torch.uint8)[::2]
    assert_equal(problem.call(vsa, variable_block_sizes=sizes), problem.call(vsa))


@pytest.mark.parametrize("case", [Pool((64, 17), heads=1), TopK((1, 1, 2, 3), 2)], ids=["pool", "topk"])
def test_a_stage_is_one_launch(vsa, draw, case):
    problem, launches = replace(draw(case), differentiated=()), []
    problem.arguments.pop(OUTPUT_GRADIENT, None)
    with watching_launches(launches.append), RecordingOps() as recorded:
        problem.call(vsa)
    assert (len(launches), len(recorded.calls)) == (1, 1)


@pytest.mark.parametrize(
    "case",
    [
        Pool(()),
        TopK((1, 2, 3, 0), 1),
        cases.sparse(batch=0),
        cases.sparse(sizes=()),
        cases.sparse(sizes=(17,), query_blocks=0),
        cases.video(batch=0),
        cases.video(sizes=(), q_sizes=(64,)),
        cases.video(sizes=(17,), q_sizes=()),
        Raster((1, 2, 5), 0.5, batch=0),
    ],
)
def test_empty_inputs(vsa, draw, path, case):
    problem = draw(case)
    with taking(path), poisoned_allocations():
        results = problem.call(vsa)
    judge(vsa, problem, results)
    assert not any(result.nan_to_num(nan=1, neginf=0).any() for result in results)


def test_no_sequences(vsa, draw):
    arguments = draw(Packed((), spare_tokens=2)).arguments
    del arguments[OUTPUT_GRADIENT]
    assert_equal(vsa.block_sparse_attn_varlen(**arguments), torch.zeros_like(arguments["q"]))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_loss_on_lse_alone(vsa, draw, path, compile_whole, is_compiled):
    """With one key, lse is q . k * log2(e) / sqrt(d). A sum also hands back a gradient whose strides are all zero."""
    problem = draw(cases.sparse(sizes=(1,)))
    q, k, v = (problem.arguments[name].requires_grad_() for name in QKV)
    attend = compile_whole(vsa.block_sparse_attn) if is_compiled else vsa.block_sparse_attn
    with taking(path):
        _, lse = attend(q, k, v, problem.arguments["block_map"], problem.arguments["variable_block_sizes"])
        dq, dk, dv = torch.autograd.grad(lse.sum(), (q, k, v))

    slope = math.log2(math.e) / math.sqrt(128)
    torch.testing.assert_close(dq, (k[:, :, :1].float() * slope).to(q.dtype).expand_as(q))
    torch.testing.assert_close(dk[:, :, 0], (q.float().sum(2) * slope).to(q.dtype), rtol=1 / 64, atol=1e-3)
    assert not dk[:, :, 1:].any() and not dv.any()


def test_huge_scores_stay_finite_on_the_portable_path(vsa, draw):
    problem = draw(cases.sparse(dim=128, dtype=torch.float16, differentiated=()))
    with taking("portable"):
        out = problem.call(vsa, **{name: torch.full_like(problem.arguments[name], 12000) for name in "qk"})[0]
    assert out.isfinite().all()


def test_nan_in_query_padding_stays_in_its_own_outputs(vsa, draw, path):
    problem = draw(cases.sparse(sizes=(64, 17), query_blocks=2))
    q, real = problem.arguments["q"].clone(), 64 + 17
    q[:, :, real:], problem.arguments[OUTPUT_GRADIENT][:, :, real:] = torch.nan, 0
    with taking(path):
        out, _, *gradients = problem.call(vsa, q=q)
        clean_out, _, *clean_gradients = problem.call(vsa)
    assert_equal([out[:, :, :real], *gradients], [clean_out[:, :, :real], *clean_gradients])


@pytest.mark.parametrize("name", cases.PROBED)
def test_an_eager_call_reaches_no_registered_op(vsa, draw, monkeypatch, name):
    """A fault in planning would otherwise only send the call the slow way. Planning is all that is done here."""
    problem = draw(cases.PROBED[name])
    for operation in vsa._runtime.operation.OPERATIONS:
        monkeypatch.setattr(operation, "_trace", lambda call: pytest.fail(f"{type(call).__name__} was traced"))
    assert vsa.explain(problem.call, vsa)


@pytest.mark.parametrize(
    ("case", "name"), [(ONE_TILE, "compress_attn_weight"), (Raster((1, 2, 3), 0.5), "gate")], ids=["tiled", "raster"]
)
def test_a_gate_of_zero_is_a_tensor_of_zeros(vsa, draw, path, case, name):
    problem = replace(draw(case), differentiated=QKV)
    with taking(path):
        assert_equal(problem.call(vsa, **{name: 0}), problem.call(vsa, **{name: 0 * problem.arguments[name]}))


def test_no_function_swallows_arguments(vsa):
    functions = [getattr(vsa, name) for name in set(vsa.__all__) - {"explain"}] + [vsa.layers.VideoAttention.forward]
    kinds = {
        p.kind for each in filter(inspect.isfunction, functions) for p in inspect.signature(each).parameters.values()
    }
    assert kinds and not kinds & {inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL}


def test_coarse_branch_has_the_bits_of_torchs_own(vsa, draw):
    """With nothing selected, the result is that branch alone."""
    problem = draw(cases.video(topk=0, gate="none", heads=2, differentiated=()))
    q, k, v = (torch.randn_like(problem.arguments[name]) for name in QKV)
    sizes, q_sizes = problem.arguments["variable_block_sizes"], problem.arguments["q_variable_block_sizes"]
    qc, kc, vc = (vsa.fused_block_mean(x, each, 64) for x, each in ((q, q_sizes), (k, sizes), (v, sizes)))
    expected = (qc @ kc.mT / 128**0.5).softmax(-1) @ vc
    assert_equal(problem.call(vsa, q=q, k=k, v=v), [expected.repeat_interleave(64, 2)])


def test_autocast_changes_nothing(vsa, device, draw):
    problem = draw(ONE_TILE)
    with torch.autocast(device, torch.float16):
        results = problem.call(vsa)
    assert_equal(results, problem.call(vsa))


@pytest.fixture
def recorded_step(vsa, draw):
    """Runs a case, and returns its results and the ops that could launch or allocate."""
    free = (torch.ops.aten.detach.default, torch.ops.aten.promote_types.default)

    def record(case):
        problem = draw(case)
        with RecordingOps() as recorded:
            results = problem.call(vsa)
        return results, [call for call in recorded.calls if call[0] not in free]

    return record


def test_a_bshd_step_is_two_ops_with_contiguous_results(vsa, recorded_step):
    results, calls = recorded_step(replace(ONE_TILE, heads=2, bshd=True, strides="strided", gate_gradient=False))
    names = [op.name().partition("::")[2] for op, *_ in calls]
    assert names == ["video_training", "video_backward"]
    assert len(calls[1][2]) == 3, "the gate's gradient was not asked for"
    assert all(result.is_contiguous() for result in results)


@pytest.mark.parametrize(
    "case",
    [
        replace(ONE_TILE, gate="float32", bshd=True),
        replace(ONE_TILE, differentiated=()),
        replace(ONE_BLOCK, selection=torch.int64),
        Raster((1, 2, 3), 0.5, batch=2),
    ],
    ids=["training", "inference", "indices", "raster"],
)
def test_fakes_describe_the_results(recorded_step, case):
    def forms(results):
        tensors = [results] if isinstance(results, torch.Tensor) else results
        return [(x.dtype, x.shape, x.is_contiguous()) for x in tensors]

    _, calls = recorded_step(case)
    ours = [call for call in calls if call[0].namespace != "aten"]
    assert ours
    for op, arguments, results in ours:
        on_meta = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.detach().to("meta"), arguments)
        assert forms(op(*on_meta)) == forms(results), op


@pytest.mark.gpu
def test_memory_is_the_results_and_one_kept_output(vsa, draw, path):
    """Rows of 32 blocks, of which each query block selects four, make all else small beside q."""
    case = cases.video(sizes=(64,) * 32, q_sizes=(64,) * 32, topk=4, heads=16, gate_gradient=False)
    for differentiated, tensors in (((), 1), (QKV, 5)):
        problem = draw(replace(case, differentiated=differentiated))
        with taking(path):
            problem.call(vsa)  # cuBLAS keeps the workspace of its first call
            peak = peak_memory(lambda problem=problem: problem.call(vsa))
        assert peak < (tensors + 1) * problem.arguments["q"].nbytes


def test_reference_is_the_same_in_chunks(vsa, draw, monkeypatch):
    problem = draw(cases.sparse(query_blocks=3, density=0.6))
    whole = problem.call(vsa.reference, precision=torch.float64)
    monkeypatch.setattr(vsa.reference, "_MOST_SCORES", 1)
    torch.testing.assert_close(problem.call(vsa.reference, precision=torch.float64), whole, rtol=0, atol=1e-12)


def test_plans_too_large_for_one_slab(vsa, draw, path, monkeypatch, fresh_plans):
    monkeypatch.setattr(vsa.sparse.slabs, "MOST_PLAN_BYTES", 1)
    problem = draw(cases.sparse(sizes=(64, 17), query_blocks=2))
    with taking(path), poisoned_allocations():
        results = problem.call(vsa)
    judge(vsa, problem, results)


@pytest.mark.gpu
def test_fastvideos_own_bounds(vsa, draw, path):
    """Its strictest: on the mean error, and on the largest over the mean magnitude."""
    problem = draw(Sparse((64,) * 16, 16, heads=2))
    problem.arguments["block_map"] = torch.ones_like(problem.arguments["block_map"]).tril(8)
    with taking(path):
        out, _, *gradients = problem.call(vsa)
    exact_out, _, *exact_gradients = problem.call(vsa.reference, precision=torch.float64)
    for result, exact in zip((out, *gradients), (exact_out, *exact_gradients), strict=True):
        errors = (result - exact).abs()
        assert errors.mean() < 1e-3 and errors.max() < 0.2 * exact.abs().mean()


def test_stages_compose_as_torchs_do(vsa, device):
    """FastVideo's own check: its coarse branch and selection, from the two stages and from plain torch."""
    torch.manual_seed(0)
    *inputs, grad = torch.randn(4, 1, 1, 3 * 64, 128).bfloat16().to(device)
    sizes = torch.full((3,), 64, dtype=torch.int32, device=device)

    def coarse_step(mean):
        leaves = [x.detach().requires_grad_() for x in inputs]
        q, k, v = map(mean, leaves)
        scores = q @ k.mT / 128**0.5
        return scores, *torch.autograd.grad(scores.softmax(-1) @ v, leaves, grad[:, :, :3])

    scores, *_ = results = coarse_step(lambda x: vsa.fused_block_mean(x, sizes, 64))
    expected = coarse_step(lambda x: x.unflatten(2, (3, 64)).float().mean(3).bfloat16())

    torch.testing.assert_close(results, expected, atol=1e-6, rtol=1 / 128)
    selected = scores[vsa.fused_topk_mask(scores, 2)].view(1, 1, 3, 2)
    assert_equal(selected.sort(descending=True).values, scores.topk(2).values)
