"""SGLang's Triton decode runs in the interpreter too, so it is the reference here."""

import pytest
import torch
from sglang.kernels.ops.attention import decode_attention

from dropin.aliases.replacements import replacement_of

BATCH, HEADS, SIZE, SPLITS = 2, 4, 64, 4


def arguments(kv_heads=2, out_dtype=torch.half):
    keys, values = torch.randn(2, 128, kv_heads, SIZE).half()
    return {
        "q": torch.randn(BATCH, HEADS, SIZE).half(),
        "k_buffer": keys,
        "v_buffer": values,
        "o": torch.zeros(BATCH, HEADS, SIZE, dtype=out_dtype),
        "kv_indptr": torch.tensor([0, 70, 79], dtype=torch.int32),
        "kv_indices": torch.randperm(128)[:79],
        "attn_logits": torch.zeros(BATCH, HEADS, SPLITS, SIZE),
        "attn_lse": torch.full((BATCH, HEADS, SPLITS), -torch.inf),
        "num_kv_splits": torch.tensor([3, 1], dtype=torch.int32),
        "max_kv_splits": SPLITS,
        "sm_scale": SIZE**-0.5,
        "k_scale": 1.0,
        "v_scale": 0.5,
    }


def assert_as_the_original(given):
    theirs = {name: x.clone() if isinstance(x, torch.Tensor) else x for name, x in given.items()}
    decode_attention.decode_attention_fwd(**given)
    with pytest.MonkeyPatch.context() as patch:
        for name in "decode_attention_fwd", "decode_attention_fwd_grouped", "decode_attention_fwd_normal":
            patch.setattr(decode_attention, name, replacement_of(getattr(decode_attention, name)).original)
        decode_attention.decode_attention_fwd(**theirs)
    assert given["o"].abs().min() > 0
    for name in {"o", "lse_out"} & given.keys():
        torch.testing.assert_close(given[name], theirs[name], atol=1e-3, rtol=2e-3)
    # With context parallelism, SGLang reads this.
    torch.testing.assert_close(given["attn_lse"].logsumexp(-1), theirs["attn_lse"].logsumexp(-1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("kv_heads", [2, HEADS])
@pytest.mark.parametrize(
    "options",
    [
        lambda: {"stop_at_request_splits": True, "logit_cap": 5.0, "sinks": torch.randn(HEADS)},
        lambda: {"lse_out": torch.zeros(BATCH, HEADS)},
        lambda: {"gate_sink": (torch.randn(BATCH, HEADS * SIZE).half(), torch.randn(BATCH, HEADS))},
    ],
    ids=["own-splits", "lse", "gate"],
)
def test_split_k(kv_heads, options):
    assert_as_the_original(arguments(kv_heads) | options())


def test_lean_on_scratch_of_sglangs_size():
    programs, rows = decode_attention._lean_decode_launch_params(2, 2)[0], decode_attention._LEAN_BLOCK_M
    scratch = {"lean_Mp": torch.empty(programs, rows), "lean_Lp": torch.empty(programs, rows)}
    scratch |= {"lean_Op": torch.empty(programs, rows, SIZE), "lean_locks": torch.zeros(programs, dtype=torch.int32)}
    assert_as_the_original(arguments(out_dtype=torch.float32) | scratch | {"enable_lean": True})


def test_a_dtype_that_we_lack_goes_to_sglangs_kernel():
    given = arguments() | {"num_kv_splits": torch.tensor([3, 1], dtype=torch.int16)}
    with pytest.warns(UserWarning, match="decode_attention_fwd to the original: num_kv_splits") as caught:
        assert_as_the_original(given)
    assert sum("dropin hands" in str(warning.message) for warning in caught) == 1


def test_a_bad_argument_raises():
    with pytest.raises(ValueError, match="kv_indptr"):
        decode_attention.decode_attention_fwd(**arguments() | {"kv_indptr": torch.zeros(1, dtype=torch.int32)})
