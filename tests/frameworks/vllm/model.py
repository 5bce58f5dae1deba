"""A small DeepSeek-V3 with experts in ModelOpt's NVFP4, and Transformers' float32 model of the same weights."""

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
        sizes = {"vocab_size": 128, "hidden_size": 128, "moe_intermediate_size": 96, "q_lora_rank": 64}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "qk_nope_head_dim": 32, "v_head_dim": 32}
        routing = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
        layers = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
        config = DeepseekV3Config(**sizes, **heads, **routing, **layers, initializer_range=0.1)
        self.folder, self.model = str(folder), DeepseekV3ForCausalLM(config).bfloat16().float().requires_grad_(False)
        # It outweighs any score, so that no rounding changes a token's experts.
        self.model.model.layers[0].mlp.gate.e_score_correction_bias.copy_(torch.tensor([0, 1, 0, 1]))
        tensors = {
            name: tensor.bfloat16() for name, tensor in self.model.state_dict().items() if ".experts." not in name
        }
        # So that the parts of each fused layer differ in their global scale.
        gains = itertools.cycle([0.3, 0.5])
        for name, matrix in self._matrices():
            weight = Weight.random(*matrix.shape, next(gains) * matrix.shape[1] ** -0.5)
            matrix.copy_(weight.values())
            stored = {**weight.for_modelopt(), "input_scale": torch.tensor(1.0)}
            tensors.update({f"{name}.{key}": tensor for key, tensor in stored.items()})
        save_file(tensors, folder / "model.safetensors")
        config.architectures, config.dtype = ["DeepseekV3ForCausalLM"], "bfloat16"
        config.topk_method, config.scoring_func = "noaux_tc", "sigmoid"  # Transformers assumes these
        config.quantization_config = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}
        config.save_pretrained(folder)

    def _matrices(self):
        """Those to quantise, by a checkpoint's names."""
        for name, layer in self.model.model.named_modules(prefix="model"):
            if isinstance(layer, torch.nn.Linear):
                yield name, layer.weight
            elif name.endswith(".experts"):
                for index, (both, down) in enumerate(zip(layer.gate_up_proj, layer.down_proj, strict=True)):
                    names = (f"{name}.{index}.{part}_proj" for part in ("gate", "up", "down"))
                    yield from zip(names, (*both.chunk(2), down), strict=True)

    def assert_predicts(self, prompt, tokens, log_probabilities, within=0.05):
        """Of the tokens that an engine chose greedily."""
        logits = self.model(torch.tensor([prompt + tokens[:-1]])).logits[0, -NEW_TOKENS:].log_softmax(-1)
        chosen = logits[range(NEW_TOKENS), tokens]
        torch.testing.assert_close(torch.tensor(log_probabilities), chosen, rtol=0, atol=within)
        torch.testing.assert_close(chosen, logits.amax(-1), rtol=0, atol=2 * within)
