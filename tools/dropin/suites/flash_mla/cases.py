"""Descriptions of sparse MLA calls, from which inputs are drawn."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal, cast

import torch
from torch import Tensor

from ...parity import Tolerance
from ...problem import OUTPUT_GRADIENT, Case, Problem
from .formats import make_named_cache
from .inputs import Lengths, Scales, make_cache, make_indices, make_kv, make_lengths, make_sink, sliced_from_larger

Scores = Literal["plain", "sharp", "rising"]
Strides = Literal["contiguous", "strided", "unaligned"]

# Elements around each row of a strided tensor. Eight 16-bit elements keep rows aligned to 16 bytes.
_MARGINS = {"strided": 8, "unaligned": 3}

DECODE_LSE = Tolerance(torch.float32, 1e-6, 8.01 / 65536, 1e-7, may_be_infinite=True)


def on_ampere(fast: bool | None) -> list[set[str]]:
    """That path takes the same calls as Hopper's."""
    return [{"ampere"}, {"portable"}] if fast is None else [{"ampere" if fast else "portable"}]


def prefill_problem(fast: bool = True, **arguments: Any) -> Problem:
    """A call of `flash_mla_sparse_fwd`, under the tolerances of FlashMLA's own tests."""
    dtype = arguments["q"].dtype
    statistic = Tolerance(torch.float32, 1e-6, 2.01 / 65536, 1e-7, may_be_infinite=True)
    out = Tolerance(dtype, 8e-4, 3.01 / 128, 7e-6)
    return Problem(
        "flash_mla_sparse_fwd",
        arguments,
        {"out": out, "max_logits": statistic, "lse": statistic},
        precision=dtype,
        row_arguments=("q", "indices", "topk_length"),
        fast=fast,
        on_ampere=on_ampere(fast),
    )


def with_gradients(problem: Problem, names: Sequence[str], grad: Tensor) -> Problem:
    """Also judge a prefill's gradients. FlashMLA has none, so only its cosine bound for dense gradients applies."""
    for name in names:
        # The sink's gradient is a few sums whose terms cancel, so their errors do not average out.
        cosine = 5e-5 if name == "attn_sink" else 7e-6
        problem.outputs[f"d{name}"] = Tolerance(problem.arguments[name].dtype, math.inf, 0.0, cosine)
    problem.arguments[OUTPUT_GRADIENT], problem.differentiated = grad, names
    if {"q", "kv"} & set(names) and problem.arguments["indices"].shape[-1]:
        problem.on_ampere = [paths | {"portable"} for paths in problem.on_ampere]
    # The gradients of kv and of the sink sum over every token.
    problem.row_arguments = (*problem.row_arguments, OUTPUT_GRADIENT) if set(names) == {"q"} else ()
    return problem


def decode_problem(kernel: ModuleType, fast: bool = True, unit: float = 1.0, **arguments: Any) -> Problem:
    """A sparse call of `flash_mla_with_kvcache`, under FlashMLA's tolerances for keys `unit` times its own."""
    dtype, is_fp8 = arguments["q"].dtype, arguments["k_cache"].element_size() == 1
    fixed = {"block_table": None, "cache_seqlens": None, "head_dim_v": 512, "is_fp8_kvcache": is_fp8}
    return Problem(
        "flash_mla_with_kvcache",
        {**fixed, "tile_scheduler_metadata": kernel.get_mla_metadata()[0], **arguments},
        {"out": Tolerance(dtype, 1e-3 * unit, 2.01 / 128, 5e-6), "lse": DECODE_LSE},
        precision=dtype,
        row_arguments=("q", "indices", "topk_length", "extra_indices_in_kvcache", "extra_topk_length"),
        fast=fast,
        on_ampere=on_ampere(fast),
        most_scratch_bytes=decode_scratch(arguments),
    )


def decode_scratch(arguments: dict[str, Any]) -> int:
    """Batch invariance may take 2 MiB for each of up to 144 multiprocessors."""
    return 288 << 20 if arguments.get("batch_invariant") else Problem.most_scratch_bytes


def shape_scores(q: Tensor, scores: Scores, scale: float) -> None:
    if scores == "sharp":
        q *= 40
    elif scores == "rising":
        # Against the keys' rising last channel, scores climb by 30 to 60 along a row. Heads 16 to 31 stay
        # level, since a kernel may decide warp by warp whether to rescale.
        slopes = (100 + 100 * torch.rand(q.shape[:-1])) / scale
        slopes[..., 16:32] = 0
        q[..., -1] = slopes


def with_strides(tensor: Tensor, strides: Strides) -> Tensor:
    if strides == "contiguous":
        return tensor
    return sliced_from_larger(tensor, _MARGINS[strides] if tensor.is_floating_point() else 3)


def split_cache(cache: Tensor, strides: Strides) -> dict[str, Tensor]:
    """Keys as two caches. Only if both are contiguous are their strides in the ratio that the Hopper path needs."""
    parts = (with_strides(part.contiguous(), strides) for part in cache.split([512, 64], dim=3))
    return dict(zip(("k_cache", "k_rope_cache"), parts, strict=True))


@dataclass(frozen=True)
class Prefill:
    s_q: int
    heads: int
    head_dim: int
    topk: int
    s_kv: int = 1000
    lengths: Lengths = None
    invalid: bool = True
    sink: bool = True
    scale: float = 0.5
    scores: Scores = "plain"
    strides: Strides = "contiguous"
    dtype: torch.dtype = torch.bfloat16
    one_query: bool = False  # every token has the same query, by a stride of zero
    differentiated: Sequence[str] = ()
    in_base_2: bool = False

    def build(self, kernel: ModuleType) -> Problem:
        rising = self.scores == "rising"
        q = torch.randn(1 if self.one_query else self.s_q, self.heads, self.head_dim, dtype=self.dtype).div_(10)
        shape_scores(q, self.scores, self.scale)
        lengths = make_lengths(self.lengths, self.s_q, self.topk)
        indices, used = make_indices((self.s_q, 1, self.topk), self.s_kv, lengths, self.invalid, rising)
        problem = prefill_problem(
            fast=self.strides != "unaligned",
            q=with_strides(q, self.strides).expand(self.s_q, -1, -1),
            kv=with_strides(make_kv(used, self.head_dim, self.dtype, rising), self.strides),
            indices=with_strides(indices, self.strides),
            sm_scale=self.scale,
            attn_sink=make_sink(self.heads, self.topk) if self.sink else None,
            topk_length=lengths,
        )
        if self.in_base_2:
            problem.arguments["return_log2_lse"] = True
        if not self.differentiated:
            return problem
        grad = torch.randn(self.s_q, self.heads, 512, dtype=self.dtype).div_(10)
        return with_gradients(problem, self.differentiated, with_strides(grad, self.strides))


@dataclass(frozen=True)
class Scope:
    """One cache and the indices into it."""

    topk: int
    page_size: int = 64
    tokens: int = 1500
    lengths: Lengths = None
    misalignment: int = 0  # bytes added to the cache's address and to its block stride
    kv_format: str | None = None  # by default V32 or V4


@dataclass(frozen=True)
class Decode:
    batch: int
    s_q: int
    heads: int
    head_dim: int
    main: Scope
    extra: Scope | None = None
    invalid: bool = True
    sink: bool = True
    scale: float | None = None
    scores: Scores = "plain"
    strides: Strides = "contiguous"
    scales: Scales = "powers"
    unit: float = 1.0  # a power of two that multiplies the keys and divides the queries
    cache_dtype: torch.dtype = torch.uint8  # a 16-bit one is also q's
    batch_invariant: bool = False
    rope_apart: bool = False

    def build(self, kernel: ModuleType) -> Problem:
        dtype = torch.bfloat16 if self.cache_dtype.itemsize == 1 else self.cache_dtype
        q = torch.randn(self.batch, self.s_q, self.heads, self.head_dim, dtype=dtype).clamp_(-1, 1)
        shape_scores(q, self.scores, self.scale or self.head_dim**-0.5)
        arguments = dict(zip(("k_cache", "indices", "topk_length"), self._scope(kernel, self.main), strict=True))
        scopes = [self.main]
        if self.extra is not None:
            names = ("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length")
            arguments |= zip(names, self._scope(kernel, self.extra), strict=True)
            scopes.append(self.extra)
        aligned = self.strides != "unaligned" and not any(scope.misalignment for scope in scopes)
        if self.rope_apart:
            arguments |= split_cache(cast(Tensor, arguments["k_cache"]), self.strides)
        return decode_problem(
            kernel,
            fast=self.strides == "contiguous" if self.rope_apart else aligned,
            unit=self.unit,
            q=with_strides(q.mul_(1 / self.unit), self.strides),
            softmax_scale=self.scale,
            attn_sink=make_sink(self.heads, sum(scope.topk for scope in scopes)) if self.sink else None,
            batch_invariant=self.batch_invariant,
            kv_format=self.main.kv_format,
            **arguments,
        )

    def _scope(self, kernel: ModuleType, scope: Scope) -> tuple[Tensor, Tensor, Tensor | None]:
        blocks, rising = -(-scope.tokens // scope.page_size), self.scores == "rising"
        lengths = make_lengths(scope.lengths, self.batch, scope.topk)
        shape = (self.batch, self.s_q, scope.topk)
        indices, used = make_indices(shape, blocks * scope.page_size, lengths, self.invalid, rising)
        pages = (blocks, scope.page_size)
        if scope.kv_format is not None:
            cache = make_named_cache(
                kernel, scope.kv_format, used.view(pages), self.scales, self.unit, scope.misalignment
            )
        elif self.cache_dtype.itemsize == 1:
            cache = make_cache(used.view(pages), self.head_dim, self.scales, self.unit, rising, scope.misalignment)
        else:
            keys = make_kv(used, self.head_dim, self.cache_dtype, rising)
            cache = with_strides(keys.unflatten(0, pages), self.strides)
        return cache.view(self.cache_dtype), with_strides(indices, self.strides), lengths


@dataclass(frozen=True)
class Into:
    """A prefill or a decode that is given its `out`, full of NaN."""

    case: Case
    strides: Strides = "contiguous"
    spare_heads: int = 0  # that follow each token's own

    def build(self, kernel: ModuleType) -> Problem:
        problem = self.case.build(kernel)
        q = problem.arguments["q"]
        wider = q.new_full((*q.shape[:-2], q.shape[-2] + self.spare_heads, 512), math.nan, dtype=problem.precision)
        problem.arguments["out"] = with_strides(wider[..., : q.shape[-2], :], self.strides)
        problem.scratch, problem.reference_arguments = ["out"], {"out": None}
        return problem
