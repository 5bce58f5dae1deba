"""One spelling for what changed in Gluon between Triton 3.6 and 3.9."""

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier
start_bulk_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
start_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
