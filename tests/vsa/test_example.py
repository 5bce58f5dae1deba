import runpy
from functools import partial

import pytest
import torch

from dropin.project import ROOT


@pytest.mark.slow
def test_loss_falls_and_follows_the_references(vsa, device):
    train = runpy.run_path(str(ROOT / "examples/train_video_block.py"))["train"]
    run = partial(train, grid=(2, 4, 6), heads=1, steps=3, device=device)

    losses = list(run(vsa.video_attention))

    assert losses == pytest.approx(list(run(partial(vsa.reference.video_attention, precision=torch.float32))), rel=5e-3)
    assert min(losses[1:]) < 0.9 * losses[0]
