"""A small DeepSeek-V3 in ModelOpt's NVFP4, and Transformers' float32 model of the same weights."""

import itertools

import torch
from safetensors.torch import save_file
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

from ..nvfp4_weights import Weight

NEW_TOKENS = 3
ENGINE = {
    "skip_tokenizer_init": True,
    "max_model_len": 128,
    "max_num_seqs": 2,
    "kv_cache_memory_bytes": 1 << 20,
    "kernel_config": {"enable_jit_warmup": False},
}


class Checkpoint:
    def __init__(self, folder):
        torch.manual_seed(0)
        sizes = {"vocab_size": 128, "hidden_size": 128, "intermediate_size": 96, "q_lora_rank": 64}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "qk_nope_head_dim": 32, "v_head_dim": 32}
        config = DeepseekV3Config(**sizes, **heads, num_hidden_layers=1, first_k_dense_replace=1, initializer_range=0.1)
        self.folder, self.model = str(folder), DeepseekV3ForCausalLM(config).bfloat16().float().requires_grad_(False)
        tensors = {name: tensor.bfloat16() for name, tensor in self.model.state_dict().items()}
        # So that the parts of each fused layer differ in their global scale.
        gains = itertools.cycle([0.3, 0.5])
        for name, layer in self.model.model.named_modules(prefix="model"):
            if isinstance(layer, torch.nn.Linear):
                weight = Weight.random(*layer.weight.shape, next(gains) * layer.in_features**-0.5)
                layer.weight.copy_(weight.values())
                stored = {**weight.for_modelopt(), "input_scale": torch.tensor(1.0)}
                tensors.update({f"{name}.{key}": tensor for key, tensor in stored.items()})
        save_file(tensors, folder / "model.safetensors")
        config.architectures, config.dtype = ["DeepseekV3ForCausalLM"], "bfloat16"
        config.quantization_config = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}
        config.save_pretrained(folder)

    def assert_predicts(self, prompt, tokens, log_probabilities, within=0.05):
        """Of the tokens that an engine chose greedily."""
        logits = self.model(torch.tensor([prompt + tokens[:-1]])).logits[0, -NEW_TOKENS:].log_softmax(-1)
        chosen = logits[range(NEW_TOKENS), tokens]
        torch.testing.assert_close(torch.tensor(log_probabilities), chosen, rtol=0, atol=within)
        torch.testing.assert_close(chosen, logits.amax(-1), rtol=0, atol=2 * within)
