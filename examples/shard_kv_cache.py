"""Decode over one long KV cache that is sharded across ranks, and compare with the answer of a single rank.

    PYTHONPATH=tools torchrun --standalone --nproc-per-node 2 examples/shard_kv_cache.py

With a GPU for each rank it uses NCCL, and otherwise gloo. Without any GPU it runs in Triton's interpreter.
"""

import argparse
import os
from types import ModuleType

import torch
import torch.distributed as dist
from torch import Tensor

import dropin
from dropin.loading import choose_device

HEADS, KV_HEADS, HEAD_SIZE = 8, 2, 128


def attend(lean: ModuleType, q: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """One request's attention over these tokens, with its log-sum-exp. In float32, so merging rounds only once."""
    keys, values = keys.to(q.device), values.to(q.device)
    offsets = torch.tensor([0, len(keys)], dtype=torch.int32, device=q.device)
    slots = torch.arange(len(keys), device=q.device)
    return lean.decode_attention(q, keys, values, offsets, slots, out_dtype=torch.float32, return_lse=True)


def gather(part: Tensor) -> Tensor:
    """Every rank's part, stacked."""
    sent = part if dist.get_backend() == "nccl" else part.cpu()
    parts = [torch.empty_like(sent) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, sent)
    return torch.stack(parts).to(part.device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, help="in the whole cache (default: 131,072 on a GPU, else 600)")
    options = parser.parse_args()
    device, gpus = choose_device(), torch.cuda.device_count()
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group("nccl" if device == "cuda" and gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    rank, ranks, lean = dist.get_rank(), dist.get_world_size(), dropin.load("lean-attention")

    # Every rank draws the same cache on the host, and moves only its own shard to its device.
    torch.manual_seed(0)
    tokens = options.tokens or (131072 if device == "cuda" else 600)
    q = (3 * torch.randn(1, HEADS, HEAD_SIZE)).to(device, torch.bfloat16)
    keys, values = torch.randn(2, tokens, KV_HEADS, HEAD_SIZE).bfloat16()

    out, lse = attend(lean, q, keys.tensor_split(ranks)[rank], values.tensor_split(ranks)[rank])
    merged, merged_lse = lean.merge_attention_states(gather(out), gather(lse))

    if rank == 0:
        whole, whole_lse = attend(lean, q, keys, values)
        # Each side rounds its weights to bfloat16, against a different maximum.
        torch.testing.assert_close(merged, whole, rtol=0, atol=2**-7 * whole.abs().max().item())
        torch.testing.assert_close(merged_lse, whole_lse)
        print(f"{ranks} ranks, {tokens} tokens: at most {(merged - whole).abs().max():.1e} from one rank's answer")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
