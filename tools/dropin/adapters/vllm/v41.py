"""DeepSeek-V4.1's own cache records on Hopper, where vLLM refuses `--kv-cache-dtype nvfp4_ds_mla`.

Without that option nothing changes: vLLM keeps V4's larger records there, and a decode kernel of its own for them.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from . import gates

_FLASH_MLA_BACKENDS = ("FLASHMLA_SPARSE", "FLASHMLA_SPARSE_DSV4", "FLASHMLA_SPARSE_DSV41")


def choosing_flash_mla(original: Callable[[Any], type]) -> Callable[[Any], type]:
    """vLLM picks a layer's class before it asks which records to store, so the one answer settles the other."""
    from vllm.models.deepseek_v41 import attention
    from vllm.models.deepseek_v41.common.ops import fused_compress_quant_cache as writers
    from vllm.models.deepseek_v41.nvidia.flashmla import DeepseekV4FlashMLAAttention

    stock_records = attention._use_v41_mxfp8_kv_record

    def _select_dsv4_attn_cls(vllm_config: Any) -> type:
        if not _wants_our_records(vllm_config):
            attention._use_v41_mxfp8_kv_record = stock_records
            return original(vllm_config)
        attention._use_v41_mxfp8_kv_record = lambda: True
        # vLLM's is an instruction that only Blackwell has.
        writers._fp32x2_to_fp4x2 = _packed_codes
        return DeepseekV4FlashMLAAttention

    return _select_dsv4_attn_cls


def _wants_our_records(vllm_config: Any) -> bool:
    backend = vllm_config.attention_config.backend
    return (
        vllm_config.cache_config.cache_dtype == "nvfp4_ds_mla"
        and gates.major() == 9
        and (backend is None or backend.name in _FLASH_MLA_BACKENDS)
        and not gates.batch_invariance()
    )


@triton.jit
def _packed_codes(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return (_code(low) | (_code(high) << 4)).to(tl.uint8)


@triton.jit
def _code(x: tl.tensor) -> tl.tensor:
    """The nearest e2m1, saturating. Each bound lies halfway between two values, and belongs to the even one."""
    size = tl.abs(x)
    code = (size > 0.25).to(tl.int32) + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
    code = code + (size > 2.5) + (size >= 3.5) + (size > 5.0)
    return code | ((x.to(tl.int32, bitcast=True) >> 28) & 8)
