"""One spelling for what changed in Gluon between Triton 3.6 and 3.9."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

start_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
start_bulk_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier
_HAS_REINTERPRET = constexpr(hasattr(shared_memory_descriptor, "reinterpret"))
_HAS_INLINE_ASM = constexpr(hasattr(gl, "inline_asm"))


@gluon.jit
def with_layout(buffer: shared_memory_descriptor, LAYOUT: constexpr) -> shared_memory_descriptor:
    """The same bytes of shared memory, arranged another way."""
    if _HAS_REINTERPRET:
        return buffer.reinterpret(buffer.dtype, buffer.shape, LAYOUT)
    else:
        return buffer._reinterpret(buffer.dtype, buffer.shape, LAYOUT)


@gluon.jit
def address_of(buffer: shared_memory_descriptor, LARGER_BYTES: constexpr) -> tensor:
    """A buffer's address, for PTX, given the total size of the kernel's larger buffers."""
    if _HAS_INLINE_ASM:
        return gl.inline_asm("mov.u32 $0, $1;", "=r,r", [buffer], gl.int32)
    else:
        # Triton 3.6 to 3.8 cannot tell, but they pack buffers in order of falling size.
        return gl.inline_asm_elementwise("mov.u32 $0, global_smem;", "=r", [], gl.int32, True, 1) + LARGER_BYTES
