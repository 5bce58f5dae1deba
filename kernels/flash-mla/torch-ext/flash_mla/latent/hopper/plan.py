"""The calls that the Hopper kernels take."""

import torch

from ..._runtime import Device, Operand, Options, Plan, Strided, cdiv
from ...cache.formats import BARE_FORMATS
from ..attention import DenseAttention
from ..persistent.launches import Attention, Kernel, launch_workers
from ..persistent.reach import out_of_reach, unreachable_cache
from .dense_fp8 import plan as dense_fp8
from .kernel import latent_attention
from .protocol import LOADER_WARPS
from .queries import ELEMENTS, widen_queries
from .softmax import scales_of

# Under this many keys a multiprocessor, the kernel of `dense_fp8` takes up to 1.3 times as long over 32 rows.
_LEAST_KEYS_FOR_32_ROWS = 2048


def declines(call: Attention, device: Device) -> str | None:
    if isinstance(call, DenseAttention) and call.descales:  # q may be copied
        return None if _suits_few_rows(call) else unreachable_cache("k_cache", call.cache, in_records=False)
    return out_of_reach(call)


def _suits_few_rows(call: DenseAttention) -> bool:
    """Whether the kernel of `dense_fp8` takes it. Beyond one tile of rows, it would widen the keys again."""
    return bool(call.q.shape[2] <= dense_fp8.MOST_ROWS) and dense_fp8.declines(call) is None


def _is_better_widened(call: DenseAttention, device: Device) -> bool:
    batch, kv_heads, rows, _ = call.q.shape
    if rows <= 16 or call.is_batch_invariant or unreachable_cache("k_cache", call.cache, in_records=False):
        return False
    return bool(batch * kv_heads * call.longest < _LEAST_KEYS_FOR_32_ROWS * device.multiprocessors)


def build(plan: Plan, call: Attention) -> None:
    if call.q.numel() == 0:
        return
    if isinstance(call, DenseAttention) and call.descales:
        if _suits_few_rows(call) and not _is_better_widened(call, plan.device):
            dense_fp8.build(plan, call)
            return
        call = call._replace(q=_widened(plan, call.q), format=BARE_FORMATS[call.format.head_dim])
    follows_widening = isinstance(call, DenseAttention) and bool(call.descales)
    options = Options(warps=LOADER_WARPS.value, registers=128, overlaps=follows_widening)
    launch_workers(plan, call, Kernel(latent_attention, options, {"scales": scales_of(call.scale)}, awaits_rounds=True))


def _widened(plan: Plan, q: Operand) -> Operand:
    widened, (batch, kv_heads, rows, head_dim) = q.new_empty(q.shape, dtype=torch.float16), q.shape
    plan.launch(
        widen_queries,
        (cdiv(q.numel(), ELEMENTS.value),),
        Options(),
        codes=Strided.of_rows(q),
        widened=widened,
        kv_heads=kv_heads,
        rows=rows,
        lines=batch * kv_heads * rows,
        HEAD_DIM=head_dim,
    )
    return widened
