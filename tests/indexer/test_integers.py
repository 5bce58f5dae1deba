"""Servers compute their lengths in NumPy, and pass them on as they are."""

from dataclasses import replace

import numpy as np
import pytest

from dropin.problem import judge

from .cases import PROBED
from .lookup_cases import small, small_paged

CASES = {name: case for name, case in PROBED.items() if "logits" in name or "topk" in name} | {
    "shifted-logits": replace(PROBED["probe-logits"], max_seqlen_k=9),
    "select": small(((3, 20),), max_seqlen_k=15),
    "select-paged": small_paged((40, 9), slot_page_size=8, max_context_len=30),
}


@pytest.mark.parametrize("name", CASES)
def test_counts_may_be_numpy_integers(indexer, draw, name):
    problem = draw(CASES[name])
    counts = {argument: np.int64(value) for argument, value in problem.arguments.items() if type(value) is int}
    judge(indexer, problem, problem.call(indexer, **counts))
