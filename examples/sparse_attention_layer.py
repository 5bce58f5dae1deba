"""Run one layer of DeepSeek's sparse attention on the indexer and flash-mla, and check it against their references.

    PYTHONPATH=tools python examples/sparse_attention_layer.py

Two prompts are prefilled together, and then decoded from paged FP8 caches. The weights are random. On a GPU the layer
has DeepSeek-V3.2's sizes; without one, a tiny layer runs in Triton's interpreter.
"""

from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dropin
from dropin.loading import choose_device

LATENT, ROPE, HEAD, PAGE = 512, 64, 128, 64
SOFTMAX_SCALE = (HEAD + ROPE) ** -0.5
FP8 = torch.float8_e4m3fn
# Hopper's FP8 sums are coarser than float32, so a few keys at the edge of the best k may differ.
LEAST_SHARED_KEYS, MOST_ERROR = 0.995, 0.01


class Sizes(NamedTuple):
    hidden: int
    query_rank: int
    heads: int
    index_heads: int
    k: int
    prompts: Sequence[int]
    steps: int


FULL = Sizes(7168, 1536, 128, 64, 2048, (5000, 700), 4)
TINY = Sizes(64, 32, 2, 4, 8, (14, 5), 2)


class Tokens(NamedTuple):
    """What the layer's projections make of each token."""

    q: Tensor  # [tokens, heads, 576], with the keys' up-projection absorbed
    latent: Tensor  # [tokens, 1, 576]
    index_q: Tensor  # FP8 [tokens, index heads, 128]
    index_key: Tensor  # [tokens, 128]
    index_weights: Tensor  # [tokens, index heads]


def rotated(x: Tensor, positions: Tensor) -> Tensor:
    """RoPE on the last 64 channels of [tokens, heads, channels]."""
    angles = positions[:, None, None] * 1e4 ** -(torch.arange(0, ROPE, 2) / ROPE)
    plain, a, b = x.split([x.shape[2] - ROPE, ROPE // 2, ROPE // 2], 2)
    return torch.cat([plain, a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], 2).to(x.dtype)


class Projections(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.query_down = nn.Linear(sizes.hidden, sizes.query_rank, bias=False)
        self.query_up = nn.Linear(sizes.query_rank, sizes.heads * (HEAD + ROPE), bias=False)
        self.latent = nn.Linear(sizes.hidden, LATENT + ROPE, bias=False)
        self.key_up, self.value_up = (nn.Parameter(torch.randn(sizes.heads, HEAD, LATENT) / LATENT**0.5) for _ in "kv")
        self.output = nn.Linear(sizes.heads * HEAD, sizes.hidden, bias=False)
        self.index_query = nn.Linear(sizes.query_rank, sizes.index_heads * HEAD, bias=False)
        self.index_key = nn.Sequential(nn.Linear(sizes.hidden, HEAD, bias=False), nn.LayerNorm(HEAD))
        self.index_weights = nn.Linear(sizes.hidden, sizes.index_heads, bias=False)

    def before(self, x: Tensor, positions: Tensor) -> Tokens:
        low_rank = F.rms_norm(self.query_down(x), [self.query_down.out_features])
        plain, rope = rotated(self.query_up(low_rank).unflatten(1, (-1, HEAD + ROPE)), positions).split([HEAD, ROPE], 2)
        q = torch.cat([torch.einsum("thd,hdl->thl", plain, self.key_up), rope], 2)
        latent, rope = rotated(self.latent(x)[:, None], positions).split([LATENT, ROPE], 2)
        latent = torch.cat([F.rms_norm(latent, [LATENT]), rope], 2)

        index_q = rotated(self.index_query(low_rank).unflatten(1, (-1, HEAD)), positions).float()
        index_key = rotated(self.index_key(x)[:, None], positions)[:, 0]
        # Each query's FP8 scale goes into its head's weight.
        scales = index_q.abs().amax(2).clamp(min=1e-4) / 448
        weights = self.index_weights(x).float() * scales * (index_q.shape[1] * HEAD) ** -0.5
        return Tokens(q, latent, (index_q / scales[..., None]).to(FP8), index_key, weights)

    def after(self, attended: Tensor) -> Tensor:
        return self.output(torch.einsum("thl,hdl->thd", attended.bfloat16(), self.value_up).flatten(1))


class Attention:
    """The layer's two caches, and its calls of the kernels or of their references."""

    def __init__(self, indexer: ModuleType, mla: ModuleType, table: Tensor, k: int, metadata: tuple) -> None:
        self.indexer, self.mla, self.table, self.k, self.metadata = indexer, mla, table, k, metadata
        self.index_cache = torch.zeros(table.numel(), PAGE, 1, 132, dtype=torch.uint8)
        self.latent_cache = torch.zeros(table.numel(), PAGE, 1, 656, dtype=torch.uint8)

    def store(self, tokens: Tokens, requests: Tensor, positions: Tensor) -> None:
        slots = self.table[requests, positions // PAGE] * PAGE + positions % PAGE
        self.indexer.indexer_k_quant_and_cache(tokens.index_key, self.index_cache, slots, 128, "ue8m0")
        self.mla.append_k_cache(self.latent_cache, tokens.latent, slots)

    def select_for_prefill(self, tokens: Tokens, requests: Tensor, positions: Tensor) -> Tensor:
        bounds = F.pad(requests.bincount().cumsum(0), (1, 0)).int()
        keys = torch.empty(len(positions), HEAD, dtype=FP8), torch.empty(len(positions))
        self.indexer.cp_gather_indexer_k_quant_cache(self.index_cache, *keys, self.table, bounds)
        starts = bounds[requests]
        return self.indexer.select_keys(
            tokens.index_q, keys, tokens.index_weights, starts, starts + positions + 1, self.k
        )

    def prefill(self, tokens: Tokens, indices: Tensor) -> Tensor:
        return self.mla.flash_mla_sparse_fwd(tokens.q, tokens.latent, indices, SOFTMAX_SCALE)[0]

    def select_for_decode(self, tokens: Tokens, _requests: Tensor, positions: Tensor) -> Tensor:
        q, lengths = tokens.index_q[:, None], positions + 1
        return self.indexer.select_paged_keys(q, self.index_cache, tokens.index_weights, lengths, self.table, self.k)

    def decode(self, tokens: Tokens, indices: Tensor) -> Tensor:
        arguments = (tokens.q[:, None], self.latent_cache, None, None, LATENT, *self.metadata, SOFTMAX_SCALE)
        return self.mla.flash_mla_with_kvcache(*arguments, is_fp8_kvcache=True, indices=indices)[0][:, 0]


def shared_keys(indices: Tensor, expected: Tensor) -> float:
    """The share of the expected keys that were chosen."""
    ordered = indices.sort().values
    found = ordered.gather(2, torch.searchsorted(ordered, expected).clamp(max=indices.shape[2] - 1)) == expected
    return found[expected >= 0].double().mean().item()


@torch.no_grad()
def run(indexer: ModuleType, mla: ModuleType, sizes: Sizes) -> Iterator[tuple[str, float, float]]:
    """For each step: its name, the share of the references' keys that it chose, and its output's relative error."""
    torch.manual_seed(0)
    layer, lengths = Projections(sizes).bfloat16(), torch.tensor(sizes.prompts, dtype=torch.int32)
    batch, width = len(lengths), -(-(max(sizes.prompts) + sizes.steps) // PAGE)
    table = torch.randperm(batch * width).int().view(batch, width)
    ours = Attention(indexer, mla, table, sizes.k, mla.get_mla_metadata())
    reference = Attention(indexer.reference, mla.reference, table, sizes.k, mla.get_mla_metadata())

    prompts = torch.repeat_interleave(lengths), torch.cat([torch.arange(length) for length in sizes.prompts]).int()
    steps = [("prefill", Attention.select_for_prefill, Attention.prefill, *prompts)]
    for step in range(sizes.steps):
        steps += [
            (f"decode {step}", Attention.select_for_decode, Attention.decode, torch.arange(batch), lengths + step)
        ]

    for name, select, attend, requests, positions in steps:
        tokens = layer.before(torch.randn(len(positions), sizes.hidden).bfloat16(), positions)
        for side in (ours, reference):
            side.store(tokens, requests, positions)
        assert torch.equal(ours.index_cache, reference.index_cache)
        indices, expected = (select(side, tokens, requests, positions) for side in (ours, reference))
        # Both attend to the same keys, so that the error is rounding alone.
        out, exact = (layer.after(attend(side, tokens, indices)).float() for side in (ours, reference))
        yield name, shared_keys(indices, expected), ((out - exact).norm() / exact.norm()).item()


def main() -> None:
    device = choose_device()
    indexer, mla = dropin.load("indexer"), dropin.load("flash-mla")
    with torch.device(device):
        for name, shared, error in run(indexer, mla, FULL if device == "cuda" else TINY):
            print(f"{name}: {shared:.3%} of the reference's keys, output within {error:.1e}")
            assert shared >= LEAST_SHARED_KEYS and error <= MOST_ERROR


if __name__ == "__main__":
    main()
