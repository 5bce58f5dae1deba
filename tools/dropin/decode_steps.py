"""The decode loops that `dropin overhead` times. Each gives the call for a step, whose cache is that much longer."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch

Step = Callable[[int], Callable[[], object]]

FIRST_LENGTH, MOST_STEPS = 1000, 1000
_LONGEST = FIRST_LENGTH + MOST_STEPS


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def _count(length: int) -> torch.Tensor:
    return torch.arange(length, dtype=torch.int32, device="cuda")


def _dense(mla: ModuleType, is_paged: bool) -> Step:
    """In pages of one token, or in one page that grows, as a cache extended by `torch.cat` does."""
    q, keys, pages = _random(1, 1, 16, 576), _random(_LONGEST, 1, 576), _count(_LONGEST + 1)

    def step(number: int) -> Callable[[], object]:
        length = FIRST_LENGTH + number
        cache, table = (keys[:length, None], pages[:length]) if is_paged else (keys[:length][None], pages[:1])
        arguments = (q, cache, table[None], pages[length : length + 1].clone(), 512)
        return lambda: mla.flash_mla_with_kvcache(*arguments, *mla.get_mla_metadata())

    return step


def _sparse(mla: ModuleType) -> Step:
    q, indices, metadata = _random(1, 1, 128, 576), _count(512).view(1, 1, -1), mla.get_mla_metadata()
    cache = mla.quantize_k_cache(_random(_LONGEST, 1, 1, 576))
    decode = partial(mla.flash_mla_with_kvcache, is_fp8_kvcache=True, indices=indices)
    return lambda number: partial(decode, q, cache[: FIRST_LENGTH + number], None, None, 512, *metadata)


def _attention(lean: ModuleType, owns_scratch: bool) -> Step:
    q, (k, v), slots = _random(1, 32, 128), _random(2, _LONGEST, 8, 128), _count(_LONGEST + 1)
    programs, floats = lean._lean_decode_launch_params(8, 4)[0], partial(torch.empty, device="cuda")
    out, splits = torch.empty_like(q), (floats(1, 32, 8, 128), floats(1, 32, 8), slots[8:9].clone(), 8)
    scratch = {"lean_Mp": floats(programs, 16), "lean_Lp": floats(programs, 16), "lean_Op": floats(programs, 16, 128)}
    forward = partial(lean.decode_attention_fwd, enable_lean=True, lean_locks=_count(programs), **scratch)

    def step(number: int) -> Callable[[], object]:
        length = FIRST_LENGTH + number
        cache, lists = (k[:length], v[:length]), (slots[: length + 1 : length].clone(), slots[:length])
        if owns_scratch:
            return partial(lean.decode_attention, q, *cache, *lists)
        return partial(forward, q, *cache, out, *lists, *splits, 0.1, 1.0, 1.0)

    return step


def _selection(indexer: ModuleType, is_paged: bool) -> Step:
    """FP8 pages of 64 keys, whose table widens, or one 16-bit page that grows."""
    q, weights, counts = _random(1, 1, 64, 128), _random(1, 64).float(), _count(_LONGEST + 1)
    keys, codes = _random(_LONGEST, 128), q.to(torch.float8_e4m3fn)
    cache = torch.zeros(_LONGEST // 64 + 1, 64, 1, 132, dtype=torch.uint8, device="cuda")

    def step(number: int) -> Callable[[], object]:
        length = FIRST_LENGTH + number
        lengths, table = counts[length : length + 1].clone(), counts[: length // 64 + 1][None]
        if is_paged:
            return partial(indexer.select_paged_keys, codes, cache, weights, lengths, table, 512)
        return partial(
            indexer.select_paged_keys, q, keys[:length][None], weights, lengths, None, 512, as_positions=True
        )

    return step


DECODE_LOOPS: dict[str, Callable[[ModuleType], Step]] = {
    "flash-mla/dense-more-pages": partial(_dense, is_paged=True),
    "flash-mla/dense-longer-page": partial(_dense, is_paged=False),
    "flash-mla/sparse-more-pages": _sparse,
    "indexer/select-more-pages": partial(_selection, is_paged=True),
    "indexer/select-longer-page": partial(_selection, is_paged=False),
    "lean-attention/decode-more-slots": partial(_attention, owns_scratch=True),
    "lean-attention/lean-more-slots": partial(_attention, owns_scratch=False),
}
