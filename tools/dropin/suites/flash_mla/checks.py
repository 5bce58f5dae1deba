"""The rows of `dropin check`."""

from ...problem import Case
from .caches import Append, Dequantize, Quantize
from .cases import Decode, Prefill, Scope
from .dense import Dense
from .varlen import Varlen


def cases(on_gpu: bool) -> dict[str, Case]:
    """Real sizes on a GPU; sizes that the interpreter runs in a second without one."""
    s_q, batch, topk, blocks = (4096, 128, 2048, 512) if on_gpu else (4, 2, 192, 2)
    tokens = 64 * blocks
    extra = Scope(topk // 2, tokens=tokens, lengths="ragged")
    context, sequence, heads = (16384, 4096, 8) if on_gpu else (300, 100, 2)
    lengths = [context * n // batch for n in range(1, batch + 1)]
    return {
        f"prefill-s{s_q}-h128-d576-k{topk}": Prefill(s_q, 128, 576, topk, tokens),
        f"prefill-s{s_q}-h16-d512-k{topk // 4}": Prefill(s_q, 16, 512, topk // 4, tokens, lengths="ragged"),
        f"prefill-train-s{batch}-h{16 * heads}": Prefill(
            batch, 16 * heads, 576, topk, tokens, differentiated=("q", "kv")
        ),
        f"decode-b{batch}-h128-d576-k{topk}": Decode(batch, 2, 128, 576, Scope(topk, tokens=tokens)),
        f"decode-b{batch}-h64-d512-k128+{extra.topk}": Decode(batch, 2, 64, 512, Scope(128, 256, tokens), extra),
        f"decode-b{batch}-h64-v41-k128+fp4-{topk}": Decode(
            batch, 1, 64, 512, Scope(128, kv_format="V41_INTERLEAVED"), Scope(topk, kv_format="V41_FP4_INTERLEAVED")
        ),
        f"dense-b{batch}-h16-q2": Dense(lengths, s_q=2),
        f"varlen-s{sequence}-h{heads}-d192": Varlen([(sequence, sequence), (30, 70)], heads, dims=(192, 128)),
        f"quantize-{tokens}-d576": Quantize(blocks, 64, 576),
        f"dequantize-{tokens}-d512": Dequantize(blocks, 64, 512),
        f"append-{batch}-d576": Append(batch),
    }
