"""Sequences that are convolved piece by piece get the outputs and gradients of torch's convolution of the whole."""

import pytest
import torch
from torch.nn import functional

BATCH, CHANNELS, WIDTH = 2, 8, 4


@pytest.fixture
def randn(device):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, device=device)


def whole(inputs, weight, bias=None, dilation=1):
    """In float64, for all but the first columns, which are history."""
    bias = None if bias is None else bias.double()
    total = functional.conv1d(inputs.double(), weight.double()[:, None], bias, dilation=dilation, groups=CHANNELS)
    return functional.silu(total).float()


@pytest.mark.parametrize(("dilation", "in_place"), [(1, False), (2, False), (1, True)])
@pytest.mark.slow
def test_pieces_hand_on_their_states_and_gradients(sconv, randn, dilation, in_place):
    kept = (WIDTH - 1) * dilation
    leaves = [randn(BATCH, CHANNELS, 11), randn(CHANNELS, WIDTH), randn(CHANNELS), randn(BATCH, CHANNELS, kept)]
    x, weight, bias, initial = (leaf.requires_grad_() for leaf in leaves)
    layer, states, outputs = sconv.layers.causal_conv1d_fn(), initial.clone(), []
    for piece in x.split([1, 8, 2], 2):
        out = states if in_place else None
        y, states = layer(
            piece, weight, bias, "silu", dilation, initial_states=states, return_final_states=True, final_states_out=out
        )
        assert (states is out) == in_place
        outputs.append(y)

    results = torch.cat(outputs, 2), states
    expected = whole(torch.cat([initial, x], 2), weight, bias, dilation), x[..., -kept:]
    torch.testing.assert_close(results[0], expected[0])
    assert torch.equal(states, expected[1])
    seeds = [randn(*result.shape) for result in results]
    torch.testing.assert_close(
        torch.autograd.grad(results, leaves, seeds), torch.autograd.grad(expected, leaves, seeds)
    )


def test_final_states_are_a_copy_padded_with_zeros(sconv, randn):
    for length in (2, 3):
        x = randn(BATCH, CHANNELS, length).bfloat16()
        _, states = sconv.causal_conv1d_fn(x, randn(CHANNELS, WIDTH), return_final_states=True)
        expected = functional.pad(x.clone(), (3 - length, 0))
        x.zero_()
        torch.testing.assert_close(states, expected, atol=0, rtol=0)


def test_explain_leaves_final_states_out_alone(sconv, randn):
    x, weight, out = randn(BATCH, CHANNELS, 5), randn(CHANNELS, WIDTH), randn(BATCH, CHANNELS, 3).zero_()
    assert sconv.explain(sconv.causal_conv1d_fn, x, weight, return_final_states=True, final_states_out=out)
    assert not out.any()


def test_a_ring_in_chosen_slots(sconv, randn, device):
    x, weight, columns = randn(3, CHANNELS, 12), randn(CHANNELS, WIDTH), 5
    state, slots = x.new_zeros(4, CHANNELS, columns), torch.tensor([2, -1, 0], device=device)
    seen, outputs = torch.zeros_like(slots), []
    for piece in x.split([1, 3, 6, 2], 2):
        outputs.append(sconv.causal_conv1d_update(piece, state, weight, None, "silu", seen, slots))
        seen += piece.shape[2]

    y, expected = torch.cat(outputs, 2), whole(functional.pad(x, (WIDTH - 1, 0)), weight)
    torch.testing.assert_close(y[::2], expected[::2])
    assert torch.equal(state[[2, 0]], x[::2, :, [10, 11, 7, 8, 9]])
    assert not y[1].any() and not state[1::2].any()


@pytest.mark.parametrize("has_history", [False, True])
def test_batched_gradients_are_those_of_each_seed(sconv, randn, has_history):
    x, weight = randn(BATCH, CHANNELS, 5).requires_grad_(), randn(CHANNELS, WIDTH).requires_grad_()
    initial = randn(BATCH, CHANNELS, WIDTH - 1).requires_grad_() if has_history else None
    y = sconv.causal_conv1d_fn(x, weight, None, "silu", initial_states=initial)
    leaves, seeds = [x, weight, initial] if has_history else [x, weight], randn(2, *y.shape)
    singly = [torch.autograd.grad(y, leaves, seed, retain_graph=True) for seed in seeds]
    batched = torch.autograd.grad(y, leaves, seeds, is_grads_batched=True)
    torch.testing.assert_close(batched, tuple(map(torch.stack, zip(*singly, strict=True))))
