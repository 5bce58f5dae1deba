"""The convolution over a dense batch [batch, channels, length] with no history, and its gradients."""

import triton
import triton.language as tl

from ..._runtime import Strided, address
from ...portable.addressing import load_inputs, locate
from ...portable.launch import await_inputs
from ...portable.taps import convolve, load_taps


@triton.jit
def load_bias(bias: Strided, channel: tl.tensor, channels: tl.tensor) -> tl.tensor:
    return tl.load(address(bias, (channel,)), channel < channels, 0.0).to(tl.float32)


@triton.jit
def _locate_tile(length: tl.tensor, channels: tl.tensor, TOKENS: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tuple:
    block, channel = locate(channels, CHANNELS, CHANNELS)
    blocks = (length + TOKENS - 1) // TOKENS
    return block, block // blocks, block % blocks * TOKENS + tl.arange(0, TOKENS)[:, None], channel


@triton.jit
def _load_shifted(
    x: Strided,
    labels: Strided,
    history: Strided,
    sequence: tl.tensor,
    token: tl.tensor,
    channel: tl.tensor,
    length: tl.tensor,
    channels: tl.tensor,
    dilation: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """Each tap's inputs, which are zero beyond the row's ends and where the label differs from the token's.

    A row with a `history` has no labels, and continues backwards into that.
    """
    inputs = ()
    if labels is not None:
        label = tl.load(address(labels, (sequence, token)), token < length, 0)
    for tap in tl.static_range(WIDTH):
        source = token - tl.cast(dilation, tl.int64) * (WIDTH - 1 - tap)
        if history is not None:
            new, old = address(x, (sequence, channel)), address(history, (sequence, channel))
            kept, wanted = tl.cast(dilation, tl.int64) * (WIDTH - 1), (token < length) & (channel < channels)
            shifted = load_inputs(new, x.strides[2], old, history.strides[2], kept, source, wanted, wanted)
        else:
            present = (token < length) & (source >= 0) & (source < length)
            if labels is not None:
                present &= tl.load(address(labels, (sequence, source)), present, 0) == label
            shifted = tl.load(address(x, (sequence, channel, source)), present & (channel < channels), 0.0)
        inputs = inputs + (shifted,)
    return inputs


@triton.jit(do_not_specialize=["length"])
def convolve_dense(
    x: Strided,
    weight: tl.tensor,
    bias: Strided,
    labels: Strided,
    history: Strided,
    y: Strided,
    length: tl.tensor,
    channels: tl.tensor,
    dilation: tl.tensor,
    FORM: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """A negative `dilation` reads later tokens instead of earlier ones."""
    _, sequence, token, channel = _locate_tile(length, channels, TOKENS, CHANNELS)
    await_inputs(OVERLAPS)
    inputs = _load_shifted(x, labels, history, sequence, token, channel, length, channels, dilation, FORM.width)
    taps = load_taps(weight, channels, FORM, CHANNELS)
    result = convolve(taps, inputs, None if bias is None else load_bias(bias, channel, channels), FORM)
    tl.store(address(y, (sequence, channel, token)), result, (token < length) & (channel < channels))


@triton.jit(do_not_specialize=["length"])
def differentiate_parameters(
    x: Strided,
    weight: tl.tensor,
    bias: Strided,
    labels: Strided,
    history: Strided,
    grad: Strided,
    sum_grad: Strided,
    partials: tl.tensor,
    length: tl.tensor,
    channels: tl.tensor,
    dilation: tl.tensor,
    FORM: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """With SiLU, `sum_grad` receives the gradient before the activation. `FORM` leaves the activation out."""
    block, sequence, token, channel = _locate_tile(length, channels, TOKENS, CHANNELS)
    in_range = (token < length) & (channel < channels)
    await_inputs(OVERLAPS)
    inputs = _load_shifted(x, labels, history, sequence, token, channel, length, channels, dilation, FORM.width)
    gradient = tl.load(address(grad, (sequence, channel, token)), in_range, 0.0).to(tl.float32)
    if sum_grad is not None:
        taps = load_taps(weight, channels, FORM, CHANNELS)
        total = convolve(taps, inputs, None if bias is None else load_bias(bias, channel, channels), FORM)
        gate = 1 / (1 + tl.exp(-total))
        gradient *= gate * (1 + total * (1 - gate))
        tl.store(address(sum_grad, (sequence, channel, token)), gradient, in_range)
    target = partials + block * (FORM.width + 1) * channels + channel
    for tap in tl.static_range(tl.constexpr(FORM.width)):
        tl.store(target, tl.sum(gradient * inputs[tap].to(tl.float32), 0, keep_dims=True), channel < channels)
        target += channels
    tl.store(target, tl.sum(gradient, 0, keep_dims=True), channel < channels)


@triton.jit(do_not_specialize=["length", "kept"])
def differentiate_history(
    grad: Strided,
    weight: tl.tensor,
    history_grad: Strided,
    length: tl.tensor,
    kept: tl.tensor,
    channels: tl.tensor,
    dilation: tl.tensor,
    FORM: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """`grad` is the gradient before the activation. A tap carries a column of the history to one token, or to none."""
    _, sequence, column, channel = _locate_tile(kept, channels, TOKENS, CHANNELS)
    in_range = (column < kept) & (channel < channels)
    await_inputs(OVERLAPS)
    gradients = ()
    for tap in tl.static_range(tl.constexpr(FORM.width)):
        token = column - tl.cast(dilation, tl.int64) * tap
        is_reached = in_range & (token >= 0) & (token < length)
        gradients = gradients + (tl.load(address(grad, (sequence, channel, token)), is_reached, 0.0),)
    taps = load_taps(weight, channels, FORM, CHANNELS)
    tl.store(address(history_grad, (sequence, channel, column)), convolve(taps, gradients, None, FORM), in_range)
