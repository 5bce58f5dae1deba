"""What PTX can do with a TMA descriptor, and Gluon cannot.

Gluon gives PTX no descriptor's address, so this names the parameters of KERNEL, whose descriptors come first.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor

from ..._runtime.ptx import run

_LOAD_CODES = constexpr("""{
    .reg .b64 map, policy, usual;
    .reg .pred leads, once;
    mov.b64 map, KERNEL_param_0; cvta.param.u64 map, map;
    createpolicy.fractional.L2::evict_first.b64 policy; createpolicy.fractional.L2::evict_normal.b64 usual;
    setp.ne.b32 once, $5, 0; selp.b64 policy, policy, usual, once;
    elect.sync _|leads, -1;
    @leads cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint
        [$1], [map, {$3, $2}], [$4], policy;
}""")
_LOAD_ACTIVATIONS = constexpr("""{
    .reg .b64 map;
    .reg .pred leads;
    mov.b64 map, KERNEL_param_12; cvta.param.u64 map, map;
    elect.sync _|leads, -1; setp.ne.and.b32 leads, $5, 0, leads;
    @leads cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [$1], [map, {$3, $2}], [$4];
}""")


@gluon.constexpr_function
def _in_kernel(ptx: str, kernel: str) -> str:
    return ptx.replace("KERNEL", kernel)


@gluon.constexpr_function
def _prefetch_ptx(count: int, kernel: str) -> str:
    """Those of the codes, scales, activations and results. Each one's shape and strides follow it."""
    lines = [
        f"mov.b64 map, {kernel}_param_{number}; cvta.param.u64 map, map; @leads prefetch.tensormap [map];"
        for number in (0, 5, 12, 17)[:count]
    ]
    return "\n".join(["{ .reg .b64 map; .reg .pred leads; elect.sync _|leads, -1;", *lines, "}"])


@gluon.jit
def prefetch_descriptors(transposed: tensor_descriptor, KERNEL: constexpr) -> None:
    run(_prefetch_ptx(3 if transposed is None else 4, KERNEL), "=r", ())


@gluon.jit
def start_loading_codes(
    place: tensor, row: tensor, word: tensor, barrier: tensor, is_read_once: tensor, KERNEL: constexpr
) -> None:
    """Weights that are read once should push nothing out of L2, least of all lines that must be written back."""
    run(_in_kernel(_LOAD_CODES, KERNEL), "=r,r,r,r,r,r", (place, row, word, barrier, is_read_once.to(gl.int32)))


@gluon.jit
def start_loading_activations(
    place: tensor, row: tensor, column: tensor, barrier: tensor, is_needed: tensor, KERNEL: constexpr
) -> None:
    """To any multiple of eight rows in shared memory."""
    run(_in_kernel(_LOAD_ACTIVATIONS, KERNEL), "=r,r,r,r,r,r", (place, row, column, barrier, is_needed.to(gl.int32)))
