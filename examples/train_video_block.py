"""Train a toy video transformer block to denoise, once with vsa and once with its reference, and print both losses.

Run `PYTHONPATH=tools python examples/train_video_block.py`. Without a GPU it runs in Triton's interpreter, slowly.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from tqdm import tqdm

from dropin.loading import choose_device, load, local_builds

CHANNELS, HEAD_SIZE, SPARSITY = 8, 128, 0.5


class Block(nn.Module):
    def __init__(self, attend: Callable[..., Tensor], heads: int) -> None:
        super().__init__()
        self.attend, width = attend, heads * HEAD_SIZE
        self.embed, self.unembed = nn.Linear(CHANNELS, width), nn.Linear(width, CHANNELS)
        self.to_qkv_and_gate = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width))
        self.mix_heads = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, video: Tensor) -> Tensor:
        """`video` is [batch, T, H, W, channels]."""
        grid, x = video.shape[1:4], self.embed(video.flatten(1, 3))
        q, k, v, gate = self.to_qkv_and_gate(x).bfloat16().unflatten(2, (4, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        attended = self.attend(q, k, v, grid, SPARSITY, gate)
        x = x + self.mix_heads(attended.float().transpose(1, 2).flatten(2))
        return self.unembed(x + self.mlp(x)).view_as(video)


def train(attend: Callable[..., Tensor], grid: Sequence[int], heads: int, steps: int, device: str) -> Iterator[float]:
    """Yield each step's loss. The weights and the data are the same for every `attend`."""
    torch.manual_seed(0)
    block = Block(attend, heads).to(device)
    optimizer = torch.optim.Adam(block.parameters(), lr=1e-3)
    for _ in range(steps):
        # Each video is one colour, which noise hides in any single token: attention has to average it out.
        clean = torch.randn(CHANNELS).to(device)
        noise = torch.randn(1, *grid, CHANNELS).to(device)
        loss = nn.functional.mse_loss(block(clean + noise), noise)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grid", type=int, nargs=3, default=(4, 6, 8), metavar=("T", "H", "W"))
    parser.add_argument("--heads", type=int, default=1)
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    run = partial(train, grid=options.grid, heads=options.heads, steps=options.steps, device=choose_device())
    with local_builds():
        vsa = load("vsa")
        ours = list(tqdm(run(vsa.video_attention), total=options.steps, unit="step"))
        reference = run(partial(vsa.reference.video_attention, precision=torch.float32))
        print("step      vsa  reference")
        for step, (loss, expected) in enumerate(zip(ours, reference, strict=True)):
            print(f"{step:4} {loss:8.4f} {expected:10.4f}")


if __name__ == "__main__":
    main()
