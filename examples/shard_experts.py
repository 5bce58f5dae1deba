"""Run a mixture whose NVFP4 experts are sharded across ranks, and compare with the answer of a single rank.

    PYTHONPATH=tools torchrun --standalone --nproc-per-node 2 examples/shard_experts.py

With a GPU for each rank it uses NCCL, and otherwise gloo. Without any GPU it runs in Triton's interpreter.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor

import dropin
from dropin.loading import choose_device

# Experts, routes for each token, the hidden and inner sizes, and tokens. A GPU gets a layer of Qwen3-30B-A3B.
SIZES = {"cuda": (128, 8, 2048, 768, 256), "cpu": (5, 2, 64, 32, 6)}


def sum_over_ranks(part: Tensor) -> Tensor:
    """In float32, so that the sum rounds only once more, however many ranks there are."""
    total = part.to(part.device if dist.get_backend() == "nccl" else "cpu", torch.float32)
    dist.all_reduce(total)
    return total.to(part)


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    device, gpus = choose_device(), torch.cuda.device_count()
    has_own_gpu = device == "cuda" and gpus >= int(os.environ["LOCAL_WORLD_SIZE"])
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group("nccl" if has_own_gpu else "gloo")
    rank, ranks, nvfp4 = dist.get_rank(), dist.get_world_size(), dropin.load("nvfp4")
    count, routes, hidden, inner, tokens = SIZES[device]

    # Every rank draws the same weights on the host, and has the same tokens and routes.
    torch.manual_seed(0)
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    weights = [torch.empty(count, *shape, dtype=torch.bfloat16).normal_(std=shape[1] ** -0.5) for shape in shapes]
    x = torch.randn(tokens, hidden).to(device, torch.bfloat16)
    topk_weights, topk_ids = torch.randn(tokens, count).to(device).softmax(1).topk(routes)

    # Only the shard reaches the device. `from_checkpoint` takes the same two options.
    shard = range(rank * count // ranks, (rank + 1) * count // ranks)
    experts = nvfp4.NVFP4Experts.from_weights(*weights, shard=shard, device=device)
    part = experts(x, topk_ids, topk_weights)  # the ids stay global: other ranks' experts add nothing here
    out, size = sum_over_ranks(part), sum_over_ranks(part.abs())

    if rank == 0:
        whole = nvfp4.NVFP4Experts.from_weights(*weights, device=device)(x, topk_ids, topk_weights)
        # Each rank's part, their sum and the single rank's answer round once each, by at most half a unit.
        error = ((out.float() - whole.float()).abs().max() / size.max()).item()
        assert error <= 1.5 * torch.finfo(x.dtype).eps, error
        print(f"{ranks} ranks, {count} experts: at most {error:.1e} of the largest output from one rank's answer")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
