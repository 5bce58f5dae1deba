"""What the parity cases do not show: tracing, 64-bit offsets, and agreement between the functions."""

import inspect
from dataclasses import replace
from importlib import import_module

import pytest
import torch

from dropin.parity import compare_exactly
from dropin.paths import watching_launches
from dropin.problem import OUTPUT_GRADIENT, judge, poisoned_allocations
from dropin.suites.sconv.cases import (
    AcceptDrafts,
    Decode,
    DecodeMetadata,
    ExtendMetadata,
    GatherScatter,
    Prefill,
    SaveWindows,
    Update,
)
from dropin.suites.sconv.dense import Dense, Step

# Each op, with two calls of it that differ in every size that a server varies. In the first, none equals a
# fixed size, or torch.compile would take the two for one.
CALLS = {
    "fill_uniform": (DecodeMetadata(5), DecodeMetadata(7)),
    "fill_ragged": (ExtendMetadata((3, 0, 4), 2, spare_rows=2), ExtendMetadata((9, 1, 1, 2), 2, spare_rows=2)),
    "convolve_packed": (Prefill((9, 2, 1, 1, 0)), Prefill((1, 2, 3, 0, 6, 2))),
    "decode": (Decode(5, tracked_rows=2), Decode(7, tracked_rows=6)),
    "store_final_windows": (Update((9, 1, 1, 2, 0)), Update((1, 2, 3, 4, 0, 7))),
    "store_chosen_rows": (GatherScatter(2, 9), GatherScatter(4, 11)),
    "save_draft_windows": tuple(SaveWindows(batch, 2, flat=True, scattered=True) for batch in (5, 7)),
    "store_accepted_windows": (AcceptDrafts(5, 2, True, flat=True), AcceptDrafts(6, 2, True, flat=True)),
    "convolve_dense": (Dense(2, 16, 5, bias=True), Dense(3, 16, 7, bias=True)),
    "step": (Step(2, 16, 1), Step(3, 16, 1)),
}

SIGNATURES = {
    "precompute_helion_decode_metadata": "B, W, cache_indices, has_initial_state",
    "precompute_helion_extend_metadata": "B, T, W, cache_indices, has_initial_state, query_start_loc",
    "fused_decode_sconv_metadata": "B, cache_indices, out=None",
    "fused_extend_sconv_metadata": "*, B, T, cache_indices, his_mode, extend_seq_lens=None, his_src=None, "
    "draft_token_num=None, out=None",
    "causal_conv1d": "x, weight, sconv_cache, cache_mask, safe_idx, cu, si, activation=None, use_residual=True, "
    "is_decode=False",
    "update_sconv_cache": "x, sconv_cache, cache_indices, has_initial_state, query_start_loc",
    "fused_causal_conv1d_update_decode": "x, weight, sconv_cache, cache_indices, cache_mask, activation=None, "
    "use_residual=True, track_mask=None, track_indices=None",
    "save_intermediate_conv_windows": "sconv_cache, hidden_states, cache_indices, intermediate_out, batch_size, "
    "draft_token_num, out_rows=None",
    "fused_gather_scatter_to_sconv_cache": "hidden_states, sconv_cache, track_conv_indices, mask, dst_indices",
    "fused_draft_extend_sconv_cache": "hidden_states, sconv_cache, cache_indices, num_accept_tokens, draft_token_num, "
    "do_tracking=False, crossed=None, track_step=None, mamba_track_indices=None",
    "causal_conv1d_fn": "hidden_states, weight, bias=None, activation=None, dilation=1, **kwargs",
    "causal_conv1d_update": "hidden_states, conv_state, weight, bias=None, activation=None, "
    "cache_seqlens=None, conv_state_indices=None",
}


def assert_identical(results, expected):
    for position, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        compare_exactly(f"result {position}", result, wanted)


def test_signatures_and_constants_are_upstreams(sconv):
    for name, expected in SIGNATURES.items():
        parameters = inspect.signature(getattr(sconv, name)).parameters.values()
        bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
        assert str(bare) == f"({expected})"
    modes = (sconv.HIS_ZEROS, sconv.HIS_PREFIX, sconv.HIS_SEQ_MINUS_EXT, sconv.HIS_ONES)
    assert (modes, sconv.PAD_SLOT_ID, sconv._FUSED_EXTEND_MAX_B) == ((0, 1, 2, 3), -1, 2047)


@pytest.mark.parametrize("name", CALLS)
def test_one_graph_serves_every_size(sconv, draw, compile_whole, name):
    first, second = map(draw, CALLS[name])
    compiled = compile_whole(getattr(sconv, first.function), dynamic=True)
    assert judge(sconv, first, first.call_function(compiled)) <= 1
    with torch.compiler.set_stance("fail_on_recompile"):
        assert judge(sconv, second, second.call_function(compiled)) <= 1


@pytest.mark.parametrize("name", CALLS)
def test_eager_calls_skip_the_ops(sconv, draw, monkeypatch, name):
    problem = draw(CALLS[name][0])
    for operation in sconv._runtime.operation.OPERATIONS:
        monkeypatch.setattr(operation, "_trace", lambda _: pytest.fail("the call was traced"))
    assert judge(sconv, problem, problem.call(sconv)) <= 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_skip_the_op_where_no_gradient_is_wanted(sconv, draw, monkeypatch, mode):
    problem = draw(Step(2, 16, 1, bias=True))
    parameters = {name: torch.nn.Parameter(problem.arguments[name]) for name in ("weight", "bias")}
    for route in ("_trace", "_differentiate"):
        monkeypatch.setattr(sconv.dense.op.STEP, route, lambda _: pytest.fail("the call was traced"))
    with mode():
        results = problem.call_function(sconv.layers.causal_conv1d_update(), **parameters)
    assert judge(sconv, problem, results) <= 1


@pytest.mark.gpu
def test_output_past_2_31(sconv, draw):
    problem = draw(Prefill((40, 50), channels=6144, irregular=False))
    [expected], lead = problem.call(sconv), 2**31 // 6144
    x, cu, si = (problem.arguments[name] for name in ("x", "cu", "si"))
    # A long first sequence goes in front, with the metadata of the one that then follows it.
    longer = {name: problem.arguments[name][[0, 0, 1]] for name in ("cache_mask", "safe_idx")}
    longer |= {"x": x[:1].expand(lead + len(x), -1).contiguous(), "cu": torch.cat([cu[:1], cu + lead])}
    longer["x"][lead:] = x
    [y] = problem.call(sconv, **longer, si=torch.cat([si.new_zeros(lead), si + 1]))
    assert torch.equal(y[lead:], expected)
    assert torch.equal(y[3:lead].amin(0), y[3]) and torch.equal(y[3:lead].amax(0), y[3])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_decode_equals_prefill_then_update(sconv, draw, dtype):
    problem = draw(Decode(8, dtype=dtype))
    expected = problem.call(sconv)
    x, weight, cache, slots, mask = problem.tensors().values()
    starts, has_history = torch.arange(9, device=x.device), mask.flatten()
    meta = sconv.precompute_helion_decode_metadata(8, 4, slots, has_history)
    y = sconv.causal_conv1d(x, weight, cache, **meta)
    assert sconv.update_sconv_cache(x, cache, slots, has_history, starts) is None
    assert y.is_contiguous()
    assert_identical([y, cache], expected)


def test_prefill_tile_of_large_calls(sconv, draw, monkeypatch, fresh_plans):
    """The interpreter is too slow for the sizes that choose it."""
    tiles = import_module(f"{sconv.__name__}.portable.tiles")
    tile = tiles.prefill_tile(1 << 14, 8, 6144, 2)
    monkeypatch.setattr(tiles, "prefill_tile", lambda *_: tile)
    problem = draw(Prefill((37, 9)))
    assert judge(sconv, problem, problem.call(sconv)) <= 1


@pytest.mark.parametrize(("channels", "width"), [(69, 4), (67, 2)])
def test_quads_of_odd_rows_give_the_same_bits(sconv, draw, monkeypatch, fresh_plans, channels, width):
    """Only large calls choose that kernel."""
    tiles = import_module(f"{sconv.__name__}.portable.tiles")
    problem, launches = draw(Prefill((19, 0, 2, 9), surplus=1, channels=channels, width=width)), []
    expected = problem.call(sconv)
    fresh_plans()
    monkeypatch.setattr(tiles, "skewed_tile", lambda *_: tiles.Tile(8, 512, 4))
    with watching_launches(launches.append), poisoned_allocations():
        assert_identical(problem.call(sconv), expected)
    assert [launch.kernel.__name__ for launch in launches] == ["convolve_skewed"]


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 200])
def test_overlapping_launches_see_each_others_results(sconv, draw, batch):
    """Each launch may start before the last has ended, and here reads what that one wrote."""
    x, weight, initial, slots, _ = draw(Decode(batch, channels=2048, irregular=False)).tensors().values()

    def chain(after_each):
        cache, y = initial.clone(), x
        for _ in range(40):
            starts, has_history, meta = sconv.fused_decode_sconv_metadata(batch, slots)
            after_each()
            y = sconv.fused_causal_conv1d_update_decode(y, damped, cache, slots, meta["cache_mask"])
            after_each()
            y = sconv.causal_conv1d(y, damped, cache, **meta)
            after_each()
            sconv.update_sconv_cache(y, cache, slots, has_history, starts)
            after_each()
        return y, cache

    damped = weight / 32
    expected = chain(torch.cuda.synchronize)
    assert expected[0].isfinite().all()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = chain(lambda: None)
    for _ in range(200):
        graph.replay()
        assert_identical(results, expected)


@pytest.mark.parametrize("channels_last", [True, False])
def test_dense_result_keeps_the_inputs_layout(sconv, draw, channels_last):
    for case in (Dense(1, 8, 3, differentiated=False), Step(1, 8, 3)):
        problem = draw(replace(case, channels_last=channels_last))
        assert problem.call(sconv)[0].stride() == problem.arguments["hidden_states"].stride()


@pytest.mark.parametrize("strides", [(8, 16, 1), (1, 2, 16), (200, 2, 40), (0, 1, 8), (8, 1, 0), (0, 0, 0)])
def test_dense_result_has_the_strides_of_empty_like(sconv, draw, strides):
    problem = draw(Dense(2, 8, 3, differentiated=False))
    x = problem.arguments["hidden_states"] = problem.arguments["weight"].new_ones(400).as_strided((2, 8, 3), strides)
    results = problem.call(sconv)
    assert results[0].stride() == torch.empty_like(x).stride() and judge(sconv, problem, results) <= 1


def test_dense_takes_the_expanded_gradient_of_a_sum(sconv, draw):
    problem = draw(Dense(2, 8, 5, bias=True))
    problem.arguments[OUTPUT_GRADIENT] = problem.arguments["weight"].new_ones(()).expand(2, 8, 5)
    assert judge(sconv, problem, problem.call(sconv)) <= 1
