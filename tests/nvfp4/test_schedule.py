"""How a product is divided among launches and splits."""

import random
from importlib import import_module

import pytest


@pytest.fixture
def column_groups(nvfp4):
    """Otherwise only the first product imports it."""
    return import_module(f"{nvfp4.__name__}.product.schedule").column_groups


def test_groups_cover_the_columns_and_leave_no_split_empty(column_groups):
    draw = random.Random(0)
    for _ in range(2000):
        row_tiles, columns = draw.choice([1, 2, 7, 140, 300]), draw.randrange(1, 60000)
        depth, programs = 64 * draw.randrange(1, 300), draw.choice([114, 132, 264])
        groups = column_groups(row_tiles, columns, depth, programs)
        edges = [group.start for group, _ in groups] + [columns]
        assert edges[0] == 0 and edges[1:] == [group.stop for group, _ in groups]
        for group, splits in groups:
            assert group.start % 128 == 0 and group.start < group.stop
            assert 1 <= splits <= -(-depth // 256)
            # The float32 sums of one wave, at most.
            assert splits == 1 or splits * row_tiles * (group.stop - group.start) <= programs * 128


def test_a_thin_last_wave_is_split(column_groups):
    groups = column_groups(4, 42 * 128, 14336, 132)
    assert groups == [(slice(0, 33 * 128), 1), (slice(33 * 128, 42 * 128), 3)]
