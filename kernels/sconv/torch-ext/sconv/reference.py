"""The same functions in plain torch, one sequence at a time. They check nothing, and wait for the device.

Those that convolve compute and return in `precision`. The metadata functions take no `out`.
"""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def fused_decode_sconv_metadata(B: int, cache_indices: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    return fused_extend_sconv_metadata(B=B, T=B, cache_indices=cache_indices, his_mode=3, draft_token_num=1)


def fused_extend_sconv_metadata(
    *,
    B: int,
    T: int,
    cache_indices: Tensor,
    his_mode: int,
    extend_seq_lens: Any = None,
    his_src: Any = None,
    draft_token_num: Any = None,
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    slots = cache_indices[:B].tolist()
    lengths = [draft_token_num] * B if his_mode == 3 else extend_seq_lens[:B].tolist()
    has_history = [his_mode == 3] * B
    if his_mode in (1, 2):
        new = lengths if his_mode == 2 else [0] * B
        has_history = [seen - length > 0 for seen, length in zip(his_src[:B].tolist(), new, strict=True)]
    starts = list(accumulate(lengths, initial=0))
    owners = [sequence for sequence, length in enumerate(lengths) for _ in range(length)] + [B - 1] * T
    gates = [has and slot != -1 for has, slot in zip(has_history, slots, strict=True)]
    new_tensor = cache_indices.new_tensor
    meta = {
        "cache_mask": new_tensor(gates, dtype=torch.bool).view(B, 1, 1),
        "safe_idx": new_tensor([max(slot, 0) for slot in slots], dtype=torch.int64),
        "cu": new_tensor(starts, dtype=torch.int64),
        "si": new_tensor(owners[:T], dtype=torch.int32),
    }
    return new_tensor(starts, dtype=torch.int32), new_tensor(has_history, dtype=torch.bool), meta


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    sconv_cache: Tensor,
    cache_mask: Tensor,
    safe_idx: Tensor,
    cu: Tensor,
    si: Tensor,
    activation: str | None = None,
    use_residual: bool = True,
    is_decode: bool = False,
    *,
    precision: torch.dtype = torch.float32,
) -> Tensor:
    y = x.new_empty(x.shape, dtype=precision)
    starts = [*cu[:-1].tolist(), len(x)]
    for b, (slot, has_history) in enumerate(zip(safe_idx.tolist(), cache_mask.flatten().tolist(), strict=True)):
        tokens = x[starts[b] : starts[b + 1]]
        inputs = _with_history(tokens, sconv_cache, slot, has_history or is_decode).to(precision)
        result = _activate(_weigh(inputs, weight), activation)
        y[starts[b] : starts[b + 1]] = result + tokens.to(precision) if use_residual else result
    return y


def update_sconv_cache(
    x: Tensor, sconv_cache: Tensor, cache_indices: Tensor, has_initial_state: Tensor, query_start_loc: Tensor
) -> None:
    starts, slots = query_start_loc.tolist(), cache_indices.tolist()
    for b, has_history in enumerate(has_initial_state.tolist()):
        tokens = x[starts[b] : starts[b + 1]]
        if slots[b] >= 0 and len(tokens):
            sconv_cache[slots[b]] = _with_history(tokens, sconv_cache, slots[b], has_history)[len(tokens) :]


def fused_causal_conv1d_update_decode(
    x: Tensor,
    weight: Tensor,
    sconv_cache: Tensor,
    cache_indices: Tensor,
    cache_mask: Tensor,
    activation: str | None = None,
    use_residual: bool = True,
    track_mask: Any = None,
    track_indices: Any = None,
    *,
    precision: torch.dtype = torch.float32,
) -> Tensor:
    slots, starts = cache_indices[: len(x)], torch.arange(len(x) + 1, device=x.device)
    has_history = cache_mask.flatten() & (slots >= 0)
    y = causal_conv1d(
        x, weight, sconv_cache, has_history, slots, starts, starts[:-1], activation, use_residual, precision=precision
    )
    update_sconv_cache(x, sconv_cache, slots, has_history, starts)
    if track_mask is not None:
        for slot, is_tracked, copy in zip(slots.tolist(), track_mask.tolist(), track_indices.tolist(), strict=False):
            if slot >= 0 and is_tracked and copy >= 0:
                sconv_cache[copy] = sconv_cache[slot]
    return y


def save_intermediate_conv_windows(
    sconv_cache: Tensor,
    hidden_states: Tensor,
    cache_indices: Tensor,
    intermediate_out: Tensor,
    batch_size: int,
    draft_token_num: int,
    out_rows: Tensor | None = None,
) -> None:
    for b, slot in enumerate(cache_indices[:batch_size].tolist()):
        row = b if out_rows is None else int(out_rows[b])
        drafts = hidden_states[b] if hidden_states.ndim == 3 else hidden_states.tensor_split(batch_size)[b]
        for t in range(draft_token_num if slot >= 0 and row >= 0 else 0):
            intermediate_out[row, t] = _with_history(drafts[: t + 1], sconv_cache, slot)[t + 1 :]


def fused_gather_scatter_to_sconv_cache(
    hidden_states: Tensor, sconv_cache: Tensor, track_conv_indices: Tensor, mask: Tensor, dst_indices: Tensor
) -> None:
    for rows, is_wanted, slot in zip(track_conv_indices.tolist(), mask.tolist(), dst_indices.tolist(), strict=False):
        if is_wanted and slot >= 0:
            sconv_cache[slot] = hidden_states[rows]


def fused_draft_extend_sconv_cache(
    hidden_states: Tensor,
    sconv_cache: Tensor,
    cache_indices: Tensor,
    num_accept_tokens: Tensor,
    draft_token_num: int,
    do_tracking: bool = False,
    crossed: Any = None,
    track_step: Any = None,
    mamba_track_indices: Any = None,
) -> None:
    _, kept, channels = sconv_cache.shape
    drafts = hidden_states.reshape(len(cache_indices), draft_token_num, channels)
    for b, (slot, accepted) in enumerate(zip(cache_indices.tolist(), num_accept_tokens.tolist(), strict=False)):
        if slot < 0 or accepted < 0:
            continue
        inputs = _with_history(drafts[b], sconv_cache, slot)
        sconv_cache[slot] = inputs[accepted:][:kept]
        if do_tracking and crossed[b] and track_step[b] >= 0 and mamba_track_indices[b] >= 0:
            sconv_cache[int(mamba_track_indices[b])] = inputs[int(track_step[b]) :][:kept]


def causal_conv1d_fn(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    *,
    seq_idx: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    precision: torch.dtype = torch.float32,
    **kwargs: Any,
) -> Any:
    (batch, channels, length), kept = hidden_states.shape, (weight.shape[1] - 1) * dilation
    if seq_idx is None and cu_seq_lens_q is not None and batch and length:
        owners = torch.repeat_interleave(cu_seq_lens_q.diff()).view(batch, -1)
        seq_idx = torch.cat([owners[:, :1].expand(-1, length - owners.shape[1]), owners], 1)
    history = hidden_states.new_zeros(batch, channels, kept) if initial_states is None else initial_states
    inputs = torch.cat([history.to(precision), hidden_states.to(precision)], 2)
    total = torch.zeros_like(hidden_states, dtype=precision)
    for tap in range(weight.shape[1]):
        columns = slice(tap * dilation, tap * dilation + length)
        earlier = inputs[..., columns]
        if seq_idx is not None:
            earlier = earlier.where((functional.pad(seq_idx, (kept, 0))[:, columns] == seq_idx)[:, None], 0)
        total = total + weight[:, tap, None].to(precision) * earlier
    y = _activate(total if bias is None else total + bias[:, None].to(precision), activation)
    if not return_final_states:
        return y
    return y, inputs[..., length:] if final_states_out is None else final_states_out.copy_(inputs[..., length:])


def causal_conv1d_update(
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    *,
    precision: torch.dtype = torch.float32,
) -> Tensor:
    y, (batch, _, length) = torch.zeros_like(hidden_states, dtype=precision), hidden_states.shape
    slots = range(batch) if conv_state_indices is None else conv_state_indices.tolist()
    for b, slot in enumerate(slots):
        if slot < 0:
            continue
        before, after = (0, 0) if cache_seqlens is None else (int(cache_seqlens[b]), int(cache_seqlens[b]) + length)
        inputs = torch.cat([conv_state[slot].roll(-before, 1).float(), hidden_states[b].float()], 1)
        conv_state[slot] = inputs[:, length:].roll(after, 1)
        y[b] = causal_conv1d_fn(inputs[None], weight, bias, activation, precision=precision)[
            0, :, conv_state.shape[2] :
        ]
    return y


def _with_history(tokens: Tensor, cache: Tensor, slot: int, has_history: bool = True) -> Tensor:
    return torch.cat([cache[slot] if has_history else cache.new_zeros(cache.shape[1:]), tokens])


def _weigh(inputs: Tensor, weight: Tensor) -> Tensor:
    count = len(inputs) - weight.shape[1] + 1
    total = inputs.new_zeros(count, inputs.shape[1])
    for tap, column in enumerate(weight.to(inputs.dtype).T):
        total += column * inputs[tap : tap + count]
    return total


def _activate(total: Tensor, activation: str | None) -> Tensor:
    return total if activation is None else functional.silu(total)
