"""The faults of top-k's arguments that the shared tests do not try."""

import pytest
import torch

from dropin.paths import watching_launches

from .selection_cases import PROBED


def expanded(arguments):
    return arguments["out"][:1].expand(4, 8)


@pytest.mark.parametrize(
    ("form", "name", "value", "error"),
    [
        ("paged", "k", -1, ValueError),
        ("paged", "k", 8.0, TypeError),
        ("paged", "page_size", 0, ValueError),
        ("paged", "page_table_row_starts", None, ValueError),
        ("paged", "out", expanded, ValueError),
        ("ragged", "tie_break", 3, ValueError),
        ("ragged", "tie_break", "low", TypeError),
        ("plain", "topk", 2**31, ValueError),
        ("plain", "lengths", lambda arguments: arguments["lengths"].long(), TypeError),
        ("plain", "score", lambda arguments: arguments["score"].to(torch.float64), TypeError),
        ("prefill", "num_rows", -1, ValueError),
        ("prefill", "stride0", 41, ValueError),
        ("decode", "stride1", 2, ValueError),
        ("decode", "next_n", 0, ValueError),
    ],
)
def test_is_refused_by_name(indexer, draw, form, name, value, error):
    problem, launches = draw(PROBED[f"topk-probed-{form}"]), []
    problem.forward(indexer)()  # so that the bad call meets its plan
    with watching_launches(launches.append), pytest.raises(error, match=rf"\b{name}\b.* got "):
        problem.forward(indexer)(**{name: value(problem.arguments) if callable(value) else value})
    assert not launches
