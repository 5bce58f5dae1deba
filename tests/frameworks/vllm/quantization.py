"""vLLM's configurations for each kind of NVFP4 checkpoint."""

from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.modelopt import ModelOptNvFp4Config

FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16, "symmetric": True}


def compressed_tensors(inputs):
    group = {"targets": ["Linear"], "weights": FP4, "input_activations": inputs}
    return CompressedTensorsConfig.from_config({"format": "nvfp4-pack-quantized", "config_groups": {"group": group}})


METHODS = {
    "modelopt": lambda: ModelOptNvFp4Config("NVFP4", True),
    "modelopt, weights only": lambda: ModelOptNvFp4Config("W4A16_NVFP4", True),
    "compressed-tensors": lambda: compressed_tensors(FP4 | {"dynamic": "local"}),
    "compressed-tensors, weights only": lambda: compressed_tensors(None),
}
