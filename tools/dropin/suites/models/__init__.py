"""`dropin bench`'s cases of whole models, on random weights. Only running one needs its framework."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ...contest import Contest
from . import experts, language, sparse_attention, video


@dataclass(frozen=True)
class ModelCase:
    framework: str
    # Given the device.
    make: Callable[[str], Contest]


def cases() -> dict[str, ModelCase]:
    generating = {
        "llama-1b-lean-4k": partial(language.patched, "lean-attention", language.LLAMA_1B, 4096),
        "llama-1b-lean-32k": partial(language.patched, "lean-attention", language.LLAMA_1B, 32768),
        "llama-1b-nvfp4-4k": partial(language.quantised, language.LLAMA_1B, 4096),
        "llama-1b-nvfp4-32k": partial(language.quantised, language.LLAMA_1B, 32768),
        "llama-8b-nvfp4-compiled": partial(language.quantised, language.LLAMA_8B, 512, compiled=True),
        "qwen3-30b-a3b-nvfp4": partial(experts.quantised, experts.QWEN3_30B_A3B, 512),
        "deepseek-4-layers-32k": partial(language.patched, "flash-mla", language.DEEPSEEK_4_LAYERS, 32768),
        "dsa-4-layers-32k-prefill": partial(sparse_attention.continued, sparse_attention.DSA_4_LAYERS, 32768, 512),
        "dsa-4-layers-64k-decode": partial(sparse_attention.continued, sparse_attention.DSA_4_LAYERS, 65536, 1),
    }
    denoising = partial(video.sparse, video.WAN_1_3B, video.LATENT_480P, 0.8)
    return {f"models/{name}": ModelCase("transformers", make) for name, make in generating.items()} | {
        "models/wan-1.3b-480p": ModelCase("diffusers", denoising)
    }
