"""A bad argument is named, with its value, before anything is launched. The shared tests spoil the plain tensors."""

import pytest
import torch

from dropin.paths import watching_launches
from dropin.suites.indexer.logits import Decode, Prefill

FLAT, PAGED = Prefill(3, 20, heads=4), Decode((70, 9), heads=4)
LATER_FLAT = Prefill(3, 20, heads=4, max_seqlen_k=20, function="fp8_fp4_mqa_logits")
LATER_PAGED = Decode((70, 9), heads=4, function="fp8_fp4_paged_mqa_logits")


def one_byte_on(cache):
    return cache.new_zeros(cache.numel() + 1)[1:].view(cache.shape)


BAD = [
    (FLAT, "kv", lambda kv: kv[0], TypeError, "kv must be a pair.*got Tensor"),
    (FLAT, "kv", lambda kv: (kv[0].bfloat16(), kv[1]), TypeError, r"kv\[0\].*got torch.bfloat16"),
    (FLAT, "kv", lambda kv: (kv[0][:, :64], kv[1]), ValueError, r"kv\[0\].*got \[20, 64\]"),
    (FLAT, "kv", lambda kv: (kv[0].T.contiguous().T, kv[1]), ValueError, r"kv\[0\].*got strides"),
    (FLAT, "kv", lambda kv: (kv[0], kv[1][1:]), ValueError, r"kv\[1\].*got \[19\]"),
    (FLAT, "kv", lambda kv: (kv[0], None), TypeError, r"kv\[1\].*got NoneType"),
    (FLAT, "q", lambda q: q.bfloat16(), TypeError, "q must be.*got torch.bfloat16"),
    (FLAT, "q", lambda q: q[..., :96], NotImplementedError, "q must have.*got 96"),
    (FLAT, "q", lambda q: q[:, :0], ValueError, r"q must have at least one head, got shape \[3, 0, 128\]"),
    (FLAT, "weights", lambda weights: weights.bfloat16(), NotImplementedError, "weights.*got torch.bfloat16"),
    (FLAT, "max_seqlen_k", lambda _: -1, ValueError, "max_seqlen_k.*got -1"),
    (FLAT, "max_seqlen_k", lambda _: 2.0, TypeError, "max_seqlen_k.*got 2.0"),
    (FLAT, "clean_logits", lambda _: torch.ones(2), TypeError, r"clean_logits.*shape \[2\]"),
    (LATER_FLAT, "max_seqlen_k", lambda _: 0, ValueError, "max_seqlen_k.*got 0"),
    (LATER_FLAT, "max_seqlen_k", lambda _: True, TypeError, "max_seqlen_k.*got True"),
    (LATER_FLAT, "q", lambda q: q[0], TypeError, "q must be a pair.*got Tensor"),
    (LATER_FLAT, "q", lambda q: (q[0], q[0]), NotImplementedError, "FP4.*got Tensor"),
    (LATER_PAGED, "q", lambda q: (q[0], q[0]), NotImplementedError, "FP4.*got Tensor"),
    (PAGED, "max_context_len", lambda _: -1, ValueError, "max_context_len.*got -1"),
    (PAGED, "block_table", lambda _: None, TypeError, "block_table.*got None"),
    (PAGED, "kv_cache", lambda cache: cache[:, ::2], ValueError, "kv_cache.*got strides"),
    (PAGED, "kv_cache", lambda cache: cache[:, :0], ValueError, "kv_cache.*at least one key, got shape"),
    (PAGED, "kv_cache", one_byte_on, ValueError, "kv_cache.*got an address 1 past"),
    (PAGED, "indices", lambda _: [0, 1], TypeError, "indices.*got list"),
]


@pytest.mark.parametrize(("case", "name", "spoil", "error", "message"), BAD, ids=[bad[-1] for bad in BAD])
def test_a_bad_argument_is_refused(indexer, draw, case, name, spoil, error, message):
    problem = draw(case)
    with watching_launches(lambda _: pytest.fail("it launched")), pytest.raises(error, match=message):
        problem.call(indexer, **{name: spoil(problem.arguments.get(name))})


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"context_lens": [4]}, TypeError, "context_lens.*got list"),
        ({"context_lens": torch.ones(2)}, TypeError, "context_lens.*got torch.float32"),
        ({"block_kv": 0}, ValueError, "block_kv.*got 0"),
        ({"num_sms": -1}, ValueError, "num_sms.*got -1"),
    ],
)
def test_the_metadata_checks_its_arguments(indexer, bad, error, message):
    good = {"context_lens": torch.ones(2, dtype=torch.int32), "block_kv": 64, "num_sms": 132}
    with pytest.raises(error, match=message):
        indexer.get_paged_mqa_logits_metadata(**good | bad)
