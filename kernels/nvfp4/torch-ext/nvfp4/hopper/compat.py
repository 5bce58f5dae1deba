"""One spelling for what changed in Gluon between Triton 3.6 and 3.9."""

from triton.experimental.gluon.language.nvidia.hopper import tma

start_bulk_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
