"""Requests for a server's indexer layer, in small integers, which FP8 and a power-of-two scale hold exactly."""

import torch

HEADS, PAGE, TOP_K = 32, 64, 8
# Each request's keys, and its pages.
LENGTHS, TABLE = (70, 6), torch.tensor([[3, 1], [2, 0]], dtype=torch.int32)


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def random_keys():
    """With 7 as the largest of each, so that its scale is 2**-6 in any writer."""
    keys = [torch.randint(-7, 8, (length, 128)).bfloat16() for length in LENGTHS]
    return [one.index_fill(1, torch.tensor(0), 7) for one in keys]


def random_queries(count):
    return torch.randint(-3, 4, (count, HEADS, 128)).to(torch.float8_e4m3fn), torch.randn(count, HEADS)


def slots_of(request, positions):
    positions = torch.as_tensor(positions)
    return TABLE[request, positions // PAGE].long() * PAGE + positions % PAGE


def best_keys(q, weights, keys):
    """For one query."""
    scores = weights.double() @ (q.double() @ keys.double().T).relu()
    return scores.topk(min(TOP_K, len(keys))).indices


def assert_chose(indices, expected):
    assert sorted(indices.tolist()) == [-1] * (TOP_K - len(expected)) + sorted(expected.tolist())
