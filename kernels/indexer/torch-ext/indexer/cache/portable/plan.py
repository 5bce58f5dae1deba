"""The launch of a write to a cache, or of a gather from it."""

from ..._runtime import Options, Plan, Strided, cdiv, unaligned, varying
from ..op import Read, Write
from ..pages import Pages
from .kernels import gather_keys, write_keys

_GATHERED_KEYS = 64


def build(plan: Plan, call: Read | Write) -> None:
    if isinstance(call, Write):
        _write(plan, call)
    elif call.table.shape[0] > 0:
        _gather(plan, call)


def _write(plan: Plan, call: Write) -> None:
    # The interpreter pays by the program, not by the element.
    count, block = call.slots.shape[0], 128 if plan.device.backend == "interpreter" else 8
    plan.launch(
        write_keys,
        (cdiv(count, block),),
        Options(fuses=False),
        keys=Strided.of_rows(call.keys),
        cache=Pages.of(call.cache, call.page_size),
        slots=Strided(unaligned(call.slots), varying(call.slots.strides)),
        count=varying(count),
        SCALING=call.scaling,
        BLOCK=block,
    )


def _gather(plan: Plan, call: Read) -> None:
    count, (requests, width) = call.codes.shape[0], call.table.shape
    plan.launch(
        gather_keys,
        (cdiv(count, _GATHERED_KEYS),),
        Options(),
        cache=Pages.of(call.cache, call.page_size),
        codes=Strided.of_rows(call.codes),
        scales=Strided(unaligned(call.scales), varying(call.scales.strides[:1])),
        table=Strided(unaligned(call.table), varying(call.table.strides)),
        bounds=Strided(unaligned(call.bounds), varying(call.bounds.strides)),
        requests=varying(requests),
        width=varying(width),
        count=varying(count),
        BLOCK=_GATHERED_KEYS,
    )
