"""Block-sparse attention over packed sequences."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._runtime import check_strided
from ..operands import INTEGERS, check_lists, check_qkv, checked_block, checked_sizes
from .op import ATTEND, BY_INDICES, ByIndices


def block_sparse_attn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    q2k_idx_list: Sequence[Tensor],
    q2k_num_list: Sequence[Tensor],
    variable_block_sizes_list: Sequence[Tensor],
    q_variable_block_sizes_list: Sequence[Tensor] | None = None,
    block_size: int = 64,
) -> Tensor:
    """`block_sparse_attn_from_indices` for each of several sequences, whose tokens are packed without padding.

    A sequence's blocks take consecutive tokens according to their sizes, until the sequence ends. A token that no
    block takes has no effect, and its output and gradients are zero.

    Args:
        q: float16 or bfloat16 [query_tokens, heads, d].
        k, v: [key_tokens, heads, d].
        cu_seqlens_q, cu_seqlens_kv: ascending integers [sequences + 1], where each sequence starts and the last ends.
        q2k_idx_list: for each sequence, indices of its own key blocks [1, heads, query_blocks, width].
        q2k_num_list: their counts [1, heads, query_blocks].
        variable_block_sizes_list: for each sequence, the tokens in each key block.
        q_variable_block_sizes_list: the same for the query blocks, which are full by default.
        block_size: the most tokens in a block: 64, 128 or 256.

    Returns:
        The output, like q.
    """
    block = checked_block(block_size)
    check_qkv(q, k, v, ("length", "heads", "d"))
    check_strided("cu_seqlens_q", cu_seqlens_q, ("sequences + 1",), INTEGERS)
    check_strided("cu_seqlens_kv", cu_seqlens_kv, cu_seqlens_q.shape, INTEGERS)
    _check_length("q2k_idx_list", q2k_idx_list, cu_seqlens_q.shape[0] - 1)
    sequences = len(q2k_idx_list)  # torch.compile may keep a tensor's size symbolic, and lists need a number
    _check_length("q2k_num_list", q2k_num_list, sequences)
    for i in range(sequences):
        names = (f"q2k_idx_list[{i}]", f"q2k_num_list[{i}]")
        check_lists(names, q2k_idx_list[i], q2k_num_list[i], (1, q.shape[1], "query_blocks"), q.device)
    query_blocks = [counts.shape[2] for counts in q2k_num_list]
    sizes = _checked_sizes("variable_block_sizes_list", variable_block_sizes_list, ["key_blocks"] * sequences, q)
    if q_variable_block_sizes_list is None:
        q_sizes = [q.new_full((blocks,), block, dtype=torch.int32) for blocks in query_blocks]
    else:
        q_sizes = _checked_sizes("q_variable_block_sizes_list", q_variable_block_sizes_list, query_blocks, q)

    query_slots, _ = _place(q, cu_seqlens_q, q_sizes, block)
    key_slots, sizes = _place(k, cu_seqlens_kv, sizes, block)
    *queries, spare = _split(q, query_slots, q_sizes, block)
    keys, values = _split(k, key_slots, sizes, block), _split(v, key_slots, sizes, block)
    calls = [
        ByIndices(queries[i], keys[i], values[i], q2k_idx_list[i], q2k_num_list[i], sizes[i], block, True)
        for i in range(sequences)
    ]
    outputs = [ATTEND(BY_INDICES(call))[0] for call in calls]
    # The gradient is deterministic in every slot that holds one token, since its atomics add once, to zero.
    return torch.cat([*outputs, torch.zeros_like(spare)], 1).squeeze(0).index_select(0, query_slots)


def _check_length(name: str, tensors: Sequence[Tensor], sequences: int) -> None:
    if not isinstance(tensors, (list, tuple)):
        raise TypeError(f"{name} must be a list of tensors, got {type(tensors).__name__}")
    if len(tensors) != sequences:
        raise ValueError(
            f"{name} must hold a tensor for each of cu_seqlens_q's {sequences} sequences, got {len(tensors)}"
        )


def _checked_sizes(name: str, sizes: Sequence[Tensor], blocks: Sequence[int | str], q: Tensor) -> list[Tensor]:
    _check_length(name, sizes, len(blocks))
    return [checked_sizes(f"{name}[{i}]", sizes[i], blocks[i], q.device) for i in range(len(blocks))]


def _place(tokens: Tensor, offsets: Tensor, sizes: Sequence[Tensor], block: int) -> tuple[Tensor, list[Tensor]]:
    """Each token's slot among all the sequences' blocks, and the sizes as cut by each sequence's end.

    Tokens that no block takes share one spare slot, after the last block. So no shape depends on the device's data.
    """
    total, device = tokens.shape[0], tokens.device
    offsets, lanes = offsets.to(device, torch.int64).clamp(0, total), torch.arange(block, device=device)
    cut_sizes, owners = [], []
    for i, wanted in enumerate(sizes):
        wanted = wanted.clamp(0, block)
        starts = offsets[i] + wanted.cumsum(0) - wanted
        cut_sizes.append((offsets[i + 1] - starts).clamp(min=0).minimum(wanted).int())
        owners.append(torch.where(lanes < cut_sizes[i][:, None], starts[:, None] + lanes, total).flatten())
    # Likewise, a spare token owns the padding.
    token_of_slot = torch.cat([*owners, lanes.new_full((1,), total)])
    slots = torch.arange(token_of_slot.shape[0], device=device)
    return slots.new_full((total + 1,), slots.shape[0] - 1).index_copy_(0, token_of_slot, slots)[:total], cut_sizes


def _split(tokens: Tensor, slots: Tensor, sizes: Sequence[Tensor], block: int) -> Sequence[Tensor]:
    """[1, length, heads, d] for each sequence, then the spare slot."""
    lengths = [*(each.shape[0] * block for each in sizes), 1]
    padded = tokens.new_zeros((sum(lengths), *tokens.shape[1:])).index_copy_(0, slots, tokens)
    # Split first, so that a sequence's strides, and with them its plan, do not depend on the others' lengths.
    return [part[None] for part in padded.split(lengths)]
