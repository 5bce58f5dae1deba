"""vLLM's CUDA platform on CPU tensors, so that its choices are those that it would make on a GPU.

Its compiled extensions cannot load. They are empty modules here, and the few ops that the tests reach are in torch.
"""

import os
import sys
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor
from vllm.platforms.interface import DeviceCapability, Platform

_EXTENSIONS = ["vllm._C_stable_libtorch", "vllm.vllm_flash_attn._vllm_fa2_C"]
if not os.environ.get("WITHOUT_FLASHMLA"):
    _EXTENSIONS += ["vllm._flashmla_C", "vllm._flashmla_extension_C"]
sys.modules.update({name: ModuleType(name) for name in _EXTENSIONS})


class HostPlatform(import_module("vllm.platforms.cuda").CudaPlatformBase):
    device_type, dispatch_key, dist_backend = "cpu", "CPU", "gloo"
    simple_compile_backend = "eager"

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(*divmod(int(os.environ["PRETENDED_CAPABILITY"]), 10))

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "tests.frameworks.vllm.worker.HostWorker"

    @classmethod
    def get_mla_prefill_backend_cls(cls, selector_config):
        return import_module("vllm.v1.attention.backends.mla.prefill.registry").MLAPrefillBackendEnum.CPU.get_class()

    get_default_ir_op_priority = Platform.get_default_ir_op_priority
    get_device_communicator_cls = Platform.get_device_communicator_cls
    get_device_name = classmethod(lambda cls, device_id=0: "host")
    get_device_total_memory = classmethod(lambda cls, device_id=0: 1 << 32)
    get_current_memory_usage = classmethod(lambda cls, device=None: 0)
    num_compute_units = classmethod(lambda cls, device_id=0: 4)
    is_pin_memory_available = is_arch_support_pdl = is_current_stream_capturing = classmethod(lambda cls: False)
    manual_seed_all = set_device = classmethod(lambda cls, _: None)


torch.accelerator.empty_cache = torch.accelerator.empty_host_cache = lambda: None
torch.accelerator.max_memory_allocated = torch.accelerator.current_device_index = lambda *_: 0

# Layers and the compiler's passes look these up, and never call them here.
for _op in (
    *("rotary_embedding", "fused_qk_norm_rope", "silu_and_mul", "silu_and_mul_quant", "silu_and_mul_per_block_quant"),
    *("static_scaled_fp8_quant", "dynamic_scaled_fp8_quant", "dynamic_per_token_scaled_fp8_quant"),
    *("per_token_group_fp8_quant", "fused_add_rms_norm", "fused_add_rms_norm_static_fp8_quant"),
    *("rms_norm_static_fp8_quant", "rms_norm_dynamic_per_token_quant", "rms_norm_per_block_quant"),
):
    torch.library.define(f"_C::{_op}", "(Tensor x) -> ()")

for _product in ("fp8", "block_fp8", "fp4"):
    torch.library.define(f"_C::cutlass_scaled_mm_supports_{_product}", "(int capability) -> bool")
    torch.library.impl(f"_C::cutlass_scaled_mm_supports_{_product}", "default", lambda capability: capability >= 100)


@torch.library.custom_op("_C::init_cpu_memory_env", mutates_args=())
def _bind_no_memory(nodes: list[int]) -> None:
    pass


@torch.library.custom_op("_C_cache_ops::concat_and_cache_mla", mutates_args=("cache",))
def _store(latent: Tensor, rope: Tensor, cache: Tensor, slots: Tensor, dtype: str, scale: Tensor, raw: bool) -> None:
    rows, slots = torch.cat([latent, rope], -1)[: len(slots)][slots >= 0], slots[slots >= 0]
    if dtype.startswith("fp8"):
        rows = (rows.float() / (1 if raw else scale)).to(torch.float8_e4m3fn).view(cache.dtype)
    cache[slots // cache.shape[1], slots % cache.shape[1]] = rows
