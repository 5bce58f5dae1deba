"""The rows of `dropin check`."""

import torch

from ...problem import Case
from .cases import Attention, Merge


def cases(on_gpu: bool) -> dict[str, Case]:
    """Real sizes on a GPU; sizes that the interpreter runs in a second without one."""
    lengths = (32768, 0, *range(512, 3400, 97)) if on_gpu else (300, 0, 17)
    heads, kv_heads, programs = (32, 8, None) if on_gpu else (8, 2, 5)
    batch, shape = len(lengths), f"b{len(lengths)}-h{heads}/{kv_heads}"
    return {
        f"lean-{shape}": Attention("lean", lengths, heads, kv_heads, programs=programs),
        f"split-k-{shape}": Attention("split", lengths, heads, kv_heads),
        f"decode-{shape}-fp8": Attention("simple", lengths, heads, kv_heads, kv_dtype=torch.float8_e4m3fn),
        f"decode-b{batch}-h16-mla": Attention("simple", lengths, 16, 1, 576, 512, layout="mla"),
        f"merge-4x{batch}-h{heads}": Merge(4, batch, heads, 128),
    }
