"""A bad argument is named, with its value, before anything is launched."""

import numpy as np
import pytest
import torch

from dropin.paths import watching_launches
from dropin.suites.sconv import cases, dense

from .test_api import assert_identical

META, RAGGED, UNIFORM = cases.DecodeMetadata(4), cases.ExtendMetadata((3, 2), 2), cases.ExtendMetadata((2, 2), 3)
PREFILL, UPDATE, DECODE = cases.Prefill((3, 2)), cases.Update((3, 2)), cases.Decode(4, tracked_rows=4)
WINDOWS, FLAT_WINDOWS = cases.SaveWindows(2, 3), cases.SaveWindows(2, 3, flat=True)
GATHER, ACCEPT = cases.GatherScatter(2), cases.AcceptDrafts(2, 3, tracking=True)
DENSE, STEP = dense.Dense(2, 8, 5, bias=True, packed=True, differentiated=False), dense.Step(2, 8, 1)
STATES = dense.Dense(2, 8, 5, history_dtype=torch.float32, final_states=True, differentiated=False)
LENGTHS = dense.Dense(1, 8, 5, lengths=(3, 2), differentiated=False)


def every_other(x):
    return x.repeat_interleave(2, -1)[..., ::2]


SPOILS = {
    "none": lambda _: None,
    "list": lambda x: x.tolist(),
    "float64": lambda x: x.double(),
    "float16": lambda x: x.half(),
    "meta": lambda x: x.to("meta"),
    "unsqueezed": lambda x: x[None],
    "one row": lambda x: x[:1],
    "narrower": lambda x: x[..., :1],
    "wider": lambda x: torch.cat([x] * 3, 1),
    "strided": every_other,
}

BAD = [
    (META, "B", -1, ValueError, "got -1"),
    (META, "B", 4.0, TypeError, "got 4.0"),
    (META, "cache_indices", "one row", ValueError, r"\[4\], got \[1\]"),
    (META, "cache_indices", "strided", ValueError, r"got strides \(2,\)"),
    (META, "cache_indices", "float64", TypeError, "got torch.float64"),
    (META, "out", (), TypeError, "got tuple"),
    (RAGGED, "T", 2**31, ValueError, "got 2147483648"),
    (RAGGED, "his_mode", 4, ValueError, "got 4"),
    (RAGGED, "cache_indices", "one row", ValueError, "at least 2 entries, got 1"),
    (RAGGED, "extend_seq_lens", "none", TypeError, "got NoneType"),
    (RAGGED, "extend_seq_lens", "strided", ValueError, r"got strides \(2,\)"),
    (RAGGED, "his_src", "none", TypeError, "got NoneType"),
    (RAGGED, "his_src", "meta", ValueError, "got meta"),
    (UNIFORM, "draft_token_num", "none", TypeError, "got None"),
    (UNIFORM, "draft_token_num", 2**30, ValueError, "got 2147483648"),
    (PREFILL, "x", "unsqueezed", ValueError, r"got \[1, 5, 48\]"),
    (PREFILL, "x", "float64", TypeError, "got torch.float64"),
    (PREFILL, "weight", "float16", TypeError, "torch.bfloat16, got torch.float16"),
    (PREFILL, "weight", "narrower", ValueError, r"2 to 8, got shape \[48, 1\]"),
    (PREFILL, "weight", "wider", ValueError, r"2 to 8, got shape \[48, 12\]"),
    (PREFILL, "weight", "one row", ValueError, r"got \[1, 4\]"),
    (PREFILL, "sconv_cache", "wider", ValueError, r"\[slots, 3, 48\], got \[5, 9, 48\]"),
    (PREFILL, "sconv_cache", "meta", ValueError, "got meta"),
    (PREFILL, "cache_mask", "one row", ValueError, r"got \[1, 1, 1\]"),
    (PREFILL, "cache_mask", "float16", TypeError, "got torch.float16"),
    (PREFILL, "safe_idx", "list", TypeError, "got list"),
    (PREFILL, "safe_idx", lambda x: x[:0], ValueError, r"5 tokens of x, got shape \[0\]"),
    (PREFILL, "cu", "one row", ValueError, r"\[3\], got \[1\]"),
    (PREFILL, "si", "one row", ValueError, r"\[5\], got \[1\]"),
    (PREFILL, "activation", "gelu", ValueError, "got 'gelu'"),
    (UPDATE, "x", "narrower", ValueError, r"got \[5, 1\]"),
    (UPDATE, "x", "float16", TypeError, "got torch.float16"),
    (UPDATE, "sconv_cache", "wider", ValueError, r"at most 7 rows in a slot, got shape \[5, 9, 48\]"),
    (UPDATE, "cache_indices", "one row", ValueError, "got 1"),
    (UPDATE, "has_initial_state", "float16", TypeError, "got torch.float16"),
    (UPDATE, "query_start_loc", "one row", ValueError, r"\[3\], got \[1\]"),
    (DECODE, "cache_indices", "one row", ValueError, "at least 4 entries, got 1"),
    (DECODE, "cache_mask", lambda x: x[:, 0], ValueError, r"got \[4, 1\]"),
    (DECODE, "track_mask", "float16", TypeError, "got torch.float16"),
    (DECODE, "track_indices", "none", TypeError, "got NoneType"),
    (DECODE, "activation", "", ValueError, "got ''"),
    (WINDOWS, "sconv_cache", "strided", ValueError, "contiguous in its last dimension"),
    (WINDOWS, "hidden_states", "strided", ValueError, "contiguous in its last dimension"),
    (WINDOWS, "hidden_states", "one row", ValueError, r"got \[1, 3, 48\]"),
    (WINDOWS, "hidden_states", lambda x: x[:, :2], ValueError, r"3 tokens .* got shape \[2, 2, 48\]"),
    (FLAT_WINDOWS, "hidden_states", lambda x: torch.cat([x, x[:1]]), ValueError, r"got shape \[7, 48\]"),
    (WINDOWS, "cache_indices", "one row", ValueError, "got 1"),
    (WINDOWS, "intermediate_out", "strided", ValueError, "contiguous in its last dimension"),
    (WINDOWS, "intermediate_out", "one row", ValueError, r"at least 2 rows, got shape \[1, 3, 3, 48\]"),
    (WINDOWS, "intermediate_out", "wider", ValueError, r"got \[3, 9, 3, 48\]"),
    (cases.SaveWindows(2, 3, scattered=True), "out_rows", "one row", ValueError, "at least 2 entries, got 1"),
    (WINDOWS, "batch_size", -1, ValueError, "got -1"),
    (GATHER, "hidden_states", "float16", TypeError, "got torch.float16"),
    (GATHER, "track_conv_indices", "narrower", ValueError, r"\[2, 3\], got \[2, 1\]"),
    (GATHER, "track_conv_indices", "float16", TypeError, "got torch.float16"),
    (GATHER, "mask", "unsqueezed", ValueError, r"got \[1, 2\]"),
    (GATHER, "dst_indices", "one row", ValueError, "got 1"),
    (ACCEPT, "hidden_states", "wider", ValueError, r"got shape \[2, 9, 48\]"),
    (ACCEPT, "num_accept_tokens", "one row", ValueError, "got 1"),
    (ACCEPT, "crossed", "none", TypeError, "got NoneType"),
    (ACCEPT, "track_step", "meta", ValueError, "got meta"),
    (ACCEPT, "mamba_track_indices", "one row", ValueError, "got 1"),
    (DENSE, "hidden_states", "unsqueezed", ValueError, r"got \[1, 2, 8, 5\]"),
    (DENSE, "weight", "float64", TypeError, "got torch.float64"),
    (DENSE, "bias", "one row", ValueError, r"\[8\], got \[1\]"),
    (DENSE, "dilation", 0, ValueError, "got 0"),
    (DENSE, "activation", "relu", ValueError, "got 'relu'"),
    (DENSE, "seq_idx", "narrower", ValueError, r"\[2, 5\], got \[2, 1\]"),
    (STATES, "initial_states", "narrower", ValueError, r"\[2, 8, 3\], got \[2, 8, 1\]"),
    (STATES, "initial_states", "list", TypeError, "got list"),
    (STATES, "final_states_out", torch.ones(2, 8, 4), ValueError, r"\[2, 8, 3\], got \[2, 8, 4\]"),
    (STATES, "final_states_out", torch.ones(2, 8, 3).int(), TypeError, "got torch.int32"),
    (STATES, "return_final_states", torch.ones(2), TypeError, r"shape \[2\]"),
    (DENSE, "initial_states", torch.ones(2, 8, 3), ValueError, "got seq_idx too"),
    (DENSE, "return_final_states", True, ValueError, "got seq_idx too"),
    (DENSE, "final_states_out", torch.ones(2, 8, 3), ValueError, "return_final_states=True, got False"),
    (DENSE, "initial_state", torch.ones(2, 8, 3), TypeError, "use initial_states"),
    (DENSE, "output_final_state", True, TypeError, "use return_final_states"),
    (DENSE, "query_start_loc", torch.arange(3), TypeError, "use seq_idx"),
    (DENSE, "conv_states", torch.ones(2, 8, 3), TypeError, "use causal_conv1d_update"),
    (LENGTHS, "return_final_states", True, ValueError, "got cu_seq_lens_q too"),
    (LENGTHS, "cu_seq_lens_q", "float16", TypeError, "got torch.float16"),
    (LENGTHS, "cu_seq_lens_q", "meta", ValueError, "got meta"),
    (LENGTHS, "cu_seq_lens_q", lambda x: x[:0], ValueError, r"got shape \[0\]"),
    (STEP, "conv_state", "narrower", ValueError, r"at least 3 inputs, got shape \[2, 8, 1\]"),
    (STEP, "conv_state", "one row", ValueError, r"got \[1, 8, 4\]"),
    (STEP, "activation", "tanh", ValueError, "got 'tanh'"),
]


def assert_refused(sconv, problem, error, pattern, **arguments):
    launches = []
    with watching_launches(launches.append), pytest.raises(error, match=pattern):
        getattr(sconv, problem.function)(**problem.arguments | arguments)
    assert launches == []


@pytest.mark.parametrize(("case", "name", "spoil", "error", "detail"), BAD)
def test_bad_argument(sconv, draw, case, name, spoil, error, detail):
    problem, spoil = draw(case), SPOILS.get(spoil, spoil)
    value = spoil(problem.arguments[name]) if callable(spoil) else spoil
    assert_refused(sconv, problem, error, f"{name} .*{detail}", **{name: value})


@pytest.mark.parametrize(
    ("case", "name", "spoil", "is_unsupported"),
    [
        (PREFILL, "x", "float64", True),
        (PREFILL, "weight", "float16", True),
        (PREFILL, "weight", "wider", True),
        (PREFILL, "cu", lambda x: x.repeat(2), True),
        (UPDATE, "sconv_cache", "wider", True),
        (UPDATE, "has_initial_state", torch.Tensor.int, True),
        (UPDATE, "cache_indices", "one row", True),
        (WINDOWS, "intermediate_out", "float16", True),
        (PREFILL, "x", torch.Tensor.int, False),
        (PREFILL, "cu", "one row", False),
        (PREFILL, "si", "float16", False),
        (WINDOWS, "intermediate_out", "one row", False),
    ],
)
def test_only_what_sglang_may_take_is_unsupported(sconv, draw, case, name, spoil, is_unsupported):
    problem = draw(case)
    with pytest.raises((TypeError, ValueError), match=name) as raised:
        problem.call(sconv, **{name: SPOILS.get(spoil, spoil)(problem.arguments[name])})
    assert isinstance(raised.value, NotImplementedError) == is_unsupported


@pytest.mark.parametrize("case", [META, RAGGED])
@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        ("none", TypeError),
        ("float16", TypeError),
        ("one row", ValueError),
        ("strided", ValueError),
        ("meta", ValueError),
    ],
)
def test_bad_out(sconv, draw, case, spoil, error):
    problem = draw(case)
    out = dict(zip(cases.METADATA, problem.call(sconv.reference), strict=True))
    for key, tensor in out.items():
        assert_refused(sconv, problem, error, rf"out\['{key}'\] .* got", out=out | {key: SPOILS[spoil](tensor)})


@pytest.mark.parametrize("name", ["cu_seqlens", "cu_seqlens_q", "cu_seq_lens_k"])
def test_packing_that_would_be_ignored_is_refused(sconv, draw, name):
    assert_refused(sconv, draw(DENSE), ValueError, f"{name} .* seq_idx", seq_idx=None, **{name: torch.arange(3)})


@pytest.mark.parametrize("name", ["output_final_states", "final_states", "out"])
def test_a_result_that_would_not_be_given_is_refused(sconv, draw, name):
    assert_refused(sconv, draw(DENSE), TypeError, f"{name} is not supported", **{name: torch.ones(1)})


FLAGS = [(PREFILL, "use_residual"), (PREFILL, "is_decode"), (DECODE, "use_residual"), (ACCEPT, "do_tracking")]


@pytest.mark.parametrize(("case", "name"), [*FLAGS, (RAGGED, "his_mode"), (DECODE, "activation")])
def test_many_elements_are_no_flag(sconv, draw, device, case, name):
    many = torch.ones(2, dtype=torch.bool, device=device)
    assert_refused(sconv, draw(case), (TypeError, ValueError), f"{name} must be .*got", **{name: many})


@pytest.mark.parametrize(("case", "name"), FLAGS)
def test_one_element_is_a_flag(sconv, draw, case, name):
    problem = draw(case)
    flipped = not problem.arguments[name]
    results = problem.call(sconv, **{name: torch.tensor([flipped])})
    assert_identical(results, problem.call(sconv, **{name: flipped}))


@pytest.mark.parametrize("dilation", [np.int64(2), True])
def test_gradients_take_any_kind_of_integer(sconv, draw, dilation):
    problem = draw(dense.Dense(1, 8, 5))
    assert_identical(problem.call(sconv, dilation=dilation), problem.call(sconv, dilation=int(dilation)))


def test_counts_may_be_numpy_integers(sconv, draw):
    assert draw(META).call(sconv, B=np.int64(4))[0].tolist() == [0, 1, 2, 3, 4]
