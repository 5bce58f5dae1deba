"""Each public function's call, and the checks that turn it into a `Selection`."""

from typing import Any, NamedTuple

import torch

from .._runtime import ANY_INTEGER, AnyTensor, UnsupportedError, check_integer, check_strided, is_tensor

_SCORES = (torch.float32, torch.float16, torch.bfloat16)
# Positions are int32, and a kernel's last step may reach a little past the last one.
MOST_COLUMNS = 2**31 - 2**20


class Selection(NamedTuple):
    """What every call comes to. Any tensor may have any strides, and all but the scores are int32."""

    scores: AnyTensor  # [rows, columns]
    lengths: AnyTensor  # [rows], unless there is a `group`
    out: AnyTensor  # [rows, k]
    starts: AnyTensor = None  # [rows], or [requests, group]
    are_ends: bool = False  # whether `lengths` count from column 0, rather than from `starts`
    is_absolute: bool = False  # whether positions do
    # The rows of each request, which share a row of `table`. `lengths` is then [requests, group], or [requests] for
    # each one's last row.
    group: int | None = None
    offsets: AnyTensor = None  # [rows], added to the positions
    table: AnyTensor = None  # [requests, pages], which turns positions into slots
    page_size: int = 1
    requests: AnyTensor = None  # [rows], each one's row of `table`
    first_rows: AnyTensor = None  # [requests + 1], which says the same another way
    first_pages: AnyTensor = None  # [rows], the column of `table` that holds position 0
    positions: AnyTensor = None  # a second output, which neither `offsets` nor `table` changes
    prefers_high: bool = False  # among equal scores


class Paged(NamedTuple):
    scores: AnyTensor
    table: AnyTensor
    lengths: AnyTensor
    k: int
    requests: AnyTensor
    tie_break: int
    starts: AnyTensor
    first_pages: AnyTensor
    page_size: int
    out: AnyTensor
    positions: AnyTensor

    def checked(self) -> Selection:
        scores, table, lengths, k, requests, tie_break, starts, first_pages, page_size, out, positions = self
        _check_rows("input", scores, lengths, starts)
        _check_count("k", k)
        _check_count("page_size", page_size, 1)
        rows = scores.shape[0]
        _check_indices("src_page_table", table, ("requests", "pages"), scores)
        if requests is None:
            _check_covers("src_page_table", table, rows)
        else:
            _check_indices("row_to_batch", requests, (rows,), scores)
        if first_pages is not None:
            _check_indices("page_table_row_starts", first_pages, (rows,), scores)
        elif starts is not None and page_size != 1:
            raise ValueError(f"row_starts needs page_table_row_starts unless page_size is 1, got {page_size}")
        return Selection(
            scores,
            lengths,
            _new_indices(scores, k) if out is None else _checked_output("out", out, scores, k),
            starts,
            table=table,
            page_size=page_size,
            requests=requests,
            first_pages=starts if first_pages is None else first_pages,
            positions=None if positions is None else _checked_output("out_raw_indices", positions, scores, k),
            prefers_high=_prefers_high(tie_break),
        )


class Ragged(NamedTuple):
    scores: AnyTensor
    offsets: AnyTensor
    lengths: AnyTensor
    k: int
    tie_break: int
    starts: AnyTensor
    out: AnyTensor

    def checked(self) -> Selection:
        scores, offsets, lengths, k, tie_break, starts, out = self
        _check_rows("input", scores, lengths, starts)
        if offsets is not None:
            _check_indices("offsets", offsets, scores.shape[:1], scores)
        _check_count("k", k)
        out = _new_indices(scores, k) if out is None else _checked_output("out", out, scores, k)
        return Selection(scores, lengths, out, starts, offsets=offsets, prefers_high=_prefers_high(tie_break))


class Plain(NamedTuple):
    scores: AnyTensor
    lengths: AnyTensor
    k: int
    starts: AnyTensor

    def checked(self) -> Selection:
        scores, lengths, k, starts = self
        _check_rows("score", scores, lengths, starts)
        _check_count("topk", k)
        return Selection(scores, lengths, _new_indices(scores, k), starts)


class Grouped(NamedTuple):
    scores: AnyTensor
    lengths: AnyTensor
    table: AnyTensor
    first_rows: AnyTensor
    k: int
    starts: AnyTensor

    def checked(self) -> Selection:
        scores, lengths, table, first_rows, k, starts = self
        _check_rows("score", scores, lengths, starts)
        _check_indices("page_table_size_1", table, ("requests", "tokens"), scores)
        _check_indices("cu_seqlens_q", first_rows, (table.shape[0] + 1,), scores)
        _check_count("topk", k)
        return Selection(scores, lengths, _new_indices(scores, k), starts, table=table, first_rows=first_rows)


class Shifted(NamedTuple):
    scores: AnyTensor
    lengths: AnyTensor
    offsets: AnyTensor
    k: int
    starts: AnyTensor

    def checked(self) -> Selection:
        scores, lengths, offsets, k, starts = self
        _check_rows("score", scores, lengths, starts)
        _check_indices("topk_indices_offset", offsets, scores.shape[:1], scores)
        _check_count("topk", k)
        return Selection(scores, lengths, _new_indices(scores, k), starts, offsets=offsets)


class Prefill(NamedTuple):
    scores: AnyTensor
    starts: AnyTensor
    ends: AnyTensor
    out: AnyTensor
    rows: int
    row_stride: int
    column_stride: int
    k: int

    def checked(self) -> Selection:
        scores, out = _leading_rows(self)
        for name, bounds in (("cu_seqlen_ks", self.starts), ("cu_seqlen_ke", self.ends)):
            _check_indices(name, bounds, ("rows",), scores)
            _check_covers(name, bounds, self.rows)
        return Selection(scores, self.ends, out, self.starts, are_ends=True)


class Decode(NamedTuple):
    scores: AnyTensor
    group: int
    lengths: AnyTensor
    out: AnyTensor
    rows: int
    row_stride: int
    column_stride: int
    k: int

    def checked(self) -> Selection:
        scores, out = _leading_rows(self)
        lengths, group = self.lengths, self.group
        _check_count("next_n", group, 1)
        is_flat = is_tensor(lengths) and lengths.ndim == 1
        _check_indices("seq_lens", lengths, ("B",) if is_flat else ("B", group), scores)
        _check_covers("seq_lens", lengths, (self.rows + group - 1) // group)
        return Selection(scores, lengths, out, group=group)


def _leading_rows(call: Prefill | Decode) -> tuple[AnyTensor, AnyTensor]:
    """Of vLLM's scores and output, which may both have more."""
    scores, out, rows = call.scores, call.out, call.rows
    _check_scores("logits", scores)
    _check_count("num_rows", rows)
    _check_count("topk_tokens", call.k)
    _check_covers("logits", scores, rows)
    for dim, stride in enumerate((call.row_stride, call.column_stride)):
        check_integer(f"stride{dim}", stride)
        if stride != scores.stride(dim) and scores.shape[dim] > 1 and scores.numel() > 0:
            raise UnsupportedError(f"stride{dim} must match the strides of logits, {scores.stride()}, got {stride}")
    _check_indices("raw_topk_indices", out, ("rows", call.k), scores)
    _check_covers("raw_topk_indices", out, rows)
    _check_writable("raw_topk_indices", out)
    return scores[:rows], out[:rows]


def _check_scores(name: str, scores: AnyTensor) -> None:
    check_strided(name, scores, ("rows", "columns"), _SCORES)
    if scores.shape[1] > MOST_COLUMNS:
        raise UnsupportedError(f"{name} must have at most {MOST_COLUMNS} columns, got {scores.shape[1]}")


def _check_rows(name: str, scores: AnyTensor, lengths: AnyTensor, starts: AnyTensor) -> None:
    _check_scores(name, scores)
    _check_indices("lengths", lengths, scores.shape[:1], scores)
    if starts is not None:
        _check_indices("row_starts", starts, scores.shape[:1], scores)


def _check_indices(name: str, tensor: AnyTensor, shape: tuple[Any, ...], scores: AnyTensor) -> None:
    check_strided(name, tensor, shape, (torch.int32,), scores.device, ANY_INTEGER)


def _check_covers(name: str, tensor: AnyTensor, rows: int) -> None:
    if tensor.shape[0] < rows:
        raise ValueError(f"{name} must have at least {rows} rows, got shape {list(tensor.shape)}")


def _checked_output(name: str, out: AnyTensor, scores: AnyTensor, k: int) -> AnyTensor:
    _check_indices(name, out, (scores.shape[0], k), scores)
    _check_writable(name, out)
    return out


def _check_writable(name: str, out: AnyTensor) -> None:
    if (out.stride(0) == 0 and out.shape[0] > 1) or (out.stride(1) == 0 and out.shape[1] > 1):
        raise ValueError(f"{name} must not be expanded, got strides {out.stride()}")


def _check_count(name: str, value: int, least: int = 0) -> None:
    check_integer(name, value, least)
    if value > MOST_COLUMNS:
        raise ValueError(f"{name} must be at most {MOST_COLUMNS}, got {value}")


def _prefers_high(tie_break: int) -> bool:
    check_integer("tie_break", tie_break)
    if not 0 <= tie_break <= 2:
        raise ValueError(f"tie_break must be 0, 1 or 2, got {tie_break}")
    return bool(tie_break == 2)


def _new_indices(scores: AnyTensor, k: int) -> AnyTensor:
    return scores.new_empty((scores.shape[0], k), dtype=torch.int32)
