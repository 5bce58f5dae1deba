"""The launch of a write to a cache, or of a read of it."""

from ..._runtime import Options, Plan, Strided, cdiv, unaligned, varying
from ...programs import rows_per_program
from ..fp8 import converts_fp8
from ..op import Read, Write
from ..records import Pages, is_word_aligned
from .kernels import read_cache, write_cache


def build(plan: Plan, call: Read | Write) -> None:
    outer, inner = call.k.shape[:2]
    tokens, tile = outer * inner, rows_per_program(4, plan.device)
    grid = (cdiv(tokens, tile),)
    common = {
        "cache": Pages.of(call.cache),
        "FORMAT": call.format,
        "ALIGNED": is_word_aligned(call.cache),
        "BLOCK_TOKENS": tile,
    }
    if isinstance(call, Read):
        plan.launch(read_cache, grid, Options(), k=call.k, NATIVE_FP8=converts_fp8(plan.device), **common)
    else:
        plan.launch(
            write_cache,
            grid,
            Options(),
            k=Strided.of_rows(call.k[:, :, 0]),
            inner=varying(inner),
            token_count=varying(tokens),
            slot_list=unaligned(call.slots),
            **common,
        )
