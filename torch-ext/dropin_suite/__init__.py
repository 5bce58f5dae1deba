"""Every kernel of dropin-kernels, each under its own name."""

from kernels import get_kernel_dep

flash_mla = get_kernel_dep("dropin-kernels/flash-mla")
indexer = get_kernel_dep("dropin-kernels/indexer")
lean_attention = get_kernel_dep("dropin-kernels/lean-attention")
nvfp4 = get_kernel_dep("dropin-kernels/nvfp4")
sconv = get_kernel_dep("dropin-kernels/sconv")
vsa = get_kernel_dep("dropin-kernels/vsa")

__all__ = ["flash_mla", "indexer", "lean_attention", "nvfp4", "sconv", "vsa"]
