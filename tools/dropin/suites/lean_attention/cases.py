"""Descriptions of decode attention calls, from which inputs are drawn."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor

from ...parity import Tolerance
from ...problem import Problem
from .inputs import Layout, fill_slots, lean_buffers, make_page_table, make_pools, nan_rows, nans, split_k_buffers

# "lean" and "split" call `decode_attention_fwd`; "simple" and "invariant" call `decode_attention`.
Route = Literal["lean", "split", "grouped", "normal", "simple", "invariant"]

LSE_TOLERANCE = Tolerance(torch.float32, 1e-5, 1 / 65536, 1e-10, may_be_infinite=True)

_SCRATCH = ("attn_logits", "attn_lse", "lean_Mp", "lean_Lp", "lean_Op")


def output_tolerance(dtype: torch.dtype) -> Tolerance:
    """SGLang's test of Lean bounds only the cosine distance, at 1e-3, and at 1e-2 for FP8."""
    return Tolerance(dtype, absolute=math.inf, relative=0.0, cosine=1e-5)


def expected_paths(
    q: Tensor, k: Tensor, v: Tensor, from_keys: bool = False, is_split: bool = False, is_portable: bool = False
) -> dict[str, Any]:
    """A `Problem`'s `fast` and `on_ampere`. `is_portable` stands for any option that only that path has."""
    in_gluon = not is_portable and q.dtype != torch.float32 and k.dtype != torch.float8_e4m3fnuz
    is_latent = from_keys and v.shape[-1] in (256, 512) and k.shape[-1] - v.shape[-1] in (0, 32, 64)
    is_latent &= k.stride(-2) * k.element_size() % 16 == 0
    streams = in_gluon and not is_split and max(k.shape[-1], v.shape[-1]) <= 128
    return {"fast": streams or (in_gluon and is_latent), "on_ampere": [{"ampere" if streams else "portable"}]}


def forward_problem(function: str, arguments: dict[str, Any], **route: bool) -> Problem:
    """A call of one of SGLang's entry points. `route` is for `expected_paths`."""
    q, k, v = (arguments[name] for name in ("q", "k_buffer", "v_buffer"))
    outputs: dict[str, Tolerance | None] = {"o": output_tolerance(arguments["o"].dtype)}
    if "lse_out" in arguments:
        outputs["lse_out"] = LSE_TOLERANCE
    paths = expected_paths(q, k, v, **route)
    return Problem(function, arguments, outputs, q.dtype, scratch=_SCRATCH, in_place=True, **paths)


@dataclass(frozen=True)
class Attention:
    route: Route
    lengths: Sequence[int]
    heads: int = 8
    kv_heads: int = 2
    head_size: int = 128
    value_size: int | None = None
    dtype: torch.dtype = torch.bfloat16
    kv_dtype: torch.dtype | None = None
    out_dtype: torch.dtype | None = None
    index_dtype: torch.dtype = torch.int32
    layout: Layout = "contiguous"
    has_mla: bool = False
    page_size: int = 1
    spare_slots: int = 7
    splits: int = 4
    programs: int | None = None  # by default, what `_lean_decode_launch_params` says
    varying: bool = False  # each draw has its own lengths, up to `lengths`, and its own split counts
    scale: float | None = None
    scale_dtype: torch.dtype | None = None  # of k_scale, 0-d, and v_scale, [1]; by default they are numbers
    scores: Literal["plain", "sharp", "rising"] = "plain"
    query_unit: float = 1.0  # a power of two that multiplies the queries and divides the scale
    logit_cap: float = 0.0
    sinks: torch.dtype | None = None
    temperature_len: int = -1
    bias_reach: int = 0  # the tokens that `relative_bias_score_mod` reaches, if it is used
    writes_lse: bool = False
    gated: bool = False

    def build(self, kernel: ModuleType) -> Problem:
        arguments = self._inputs() | self._score_options(kernel)
        if self.route in ("simple", "invariant"):
            problem = self._returning_problem(arguments)
        else:
            problem = self._writing_problem(kernel, arguments)
        if self.bias_reach:
            problem.reference_arguments = {"score_mod": kernel.reference.relative_bias_score_mod}
        return problem

    @property
    def _out_shape(self) -> tuple[int, int, int]:
        return len(self.lengths), self.heads, self.value_size or self.head_size

    @property
    def _route(self) -> dict[str, bool]:
        is_split = self.route not in ("lean", "simple", "invariant")
        if self.route in ("simple", "invariant"):
            from_keys = self.layout == "mla" and (self._out_shape[2] < self.head_size or self.head_size == 512)
        else:
            from_keys = (
                self.has_mla and self.route != "normal" and (self.route != "split" or self.heads > self.kv_heads)
            )
        return {"from_keys": from_keys, "is_split": is_split, "is_portable": self.bias_reach > 0}

    def _inputs(self) -> dict[str, Any]:
        batch, heads, value_size = self._out_shape
        lengths, capacity = torch.tensor(self.lengths, dtype=torch.int64), sum(self.lengths)
        if self.varying:
            lengths = (lengths * (torch.rand(batch) * 1.2 - 0.2).clamp(0, 1)).long()
        slots = capacity + self.spare_slots + self.page_size
        indptr, indices, used = make_page_table(lengths, capacity, slots, self.page_size)
        k, v = make_pools(slots, self.kv_heads, self.head_size, value_size, self.kv_dtype or self.dtype, self.layout)
        k_scale = fill_slots(k, used, rising=self.scores == "rising")
        v_scale = k_scale if self.layout == "mla" else fill_slots(v, used)

        scale = self.head_size**-0.5 if self.scale is None else self.scale
        queries = torch.randn(batch, heads, self.head_size) * (20 if self.scores == "sharp" else 1)
        if self.scores == "rising":
            # Scores climb by up to 100 along the tokens. Some heads stay level, since a kernel may skip rescaling.
            queries[..., -1] = (torch.rand(batch, heads) * 16 - 4).clamp(min=0) / scale
        q = nan_rows(batch, heads, self.head_size, self.dtype, self.layout).copy_(queries * self.query_unit)
        # Unequal and never 1, so that a dropped or swapped scale shows in every case.
        scales: dict[str, Any] = {"k_scale": k_scale * 1.25, "v_scale": v_scale * 0.75}
        if self.scale_dtype:
            shapes = {"k_scale": (), "v_scale": (1,)}
            scales = {name: ((torch.rand(shapes[name]) + 1) * x).to(self.scale_dtype) for name, x in scales.items()}
        return {
            "q": q,
            "k_cache": k,
            "v_cache": v,
            "kv_indptr": indptr,
            "kv_indices": indices.to(self.index_dtype),
            "sm_scale": scale / self.query_unit,
            **scales,
        }

    def _score_options(self, kernel: ModuleType) -> dict[str, Any]:
        options: dict[str, Any] = {"logit_cap": self.logit_cap, "xai_temperature_len": self.temperature_len}
        if self.sinks:
            # About as heavy as all of the longest request's tokens together.
            options["sinks"] = (torch.randn(self.heads) + math.log(1 + max(self.lengths))).to(self.sinks)
        if self.bias_reach:
            aux = nan_rows(len(self.lengths), self.heads, self.bias_reach, self.dtype, "unaligned").normal_(0, 2)
            options |= {"score_mod": kernel.relative_bias_score_mod, "aux_tensors": [aux]}
        return options

    def _returning_problem(self, arguments: dict[str, Any]) -> Problem:
        arguments |= {"batch_invariant": self.route == "invariant", "out_dtype": self.out_dtype, "return_lse": True}
        outputs: dict[str, Tolerance | None] = {
            "out": output_tolerance(self.out_dtype or self.dtype),
            "lse": LSE_TOLERANCE,
        }
        paths = expected_paths(arguments["q"], arguments["k_cache"], arguments["v_cache"], **self._route)
        return Problem("decode_attention", arguments, outputs, self.dtype, **paths)

    def _writing_problem(self, kernel: ModuleType, arguments: dict[str, Any]) -> Problem:
        arguments |= {"k_buffer": arguments.pop("k_cache"), "v_buffer": arguments.pop("v_cache")}
        arguments |= split_k_buffers(self._out_shape, self.splits, spare_rows=1)
        arguments["o"] = nan_rows(*self._out_shape, self.out_dtype or self.dtype, self.layout)
        arguments["page_size"] = self.page_size
        if self.varying:
            arguments["num_kv_splits"].random_(1, self.splits + 1)
        if self.has_mla:
            arguments["has_mla"] = True
        batch, heads, value_size = self._out_shape
        if self.writes_lse:
            arguments |= {"lse_out": nans(batch, heads + 3)[:, :heads], "stop_at_request_splits": True}
        if self.gated:
            # Both are columns of one projection, as in Inkling 2.
            gate, sinks = (torch.randn(batch, heads * (value_size + 1)) * 2).to(self.dtype).tensor_split([-heads], 1)
            arguments["gate_sink"] = gate, sinks.add_(torch.tensor(self.lengths)[:, None].log1p())
        function = "decode_attention_fwd"
        if self.route == "lean":
            programs = self.programs or kernel._lean_decode_launch_params(self.kv_heads, self.heads // self.kv_heads)[0]
            arguments |= lean_buffers(programs, self._out_shape[2])
        elif self.route != "split":
            function += f"_{self.route}"
            arguments["sm_scale_withk"] = arguments.pop("sm_scale") * arguments.pop("k_scale")
        return forward_problem(function, arguments, **self._route)


@dataclass(frozen=True)
class Merge:
    shards: int
    batch: int
    heads: int
    value_size: int
    dtype: torch.dtype = torch.bfloat16
    tokens: int | None = None  # for each request, in the shapes of flash-mla's decode

    def build(self, kernel: ModuleType) -> Problem:
        """A quarter of the states are empty, as are all of the first head's. The others would overflow `exp`."""
        states = (self.shards, self.batch * (self.tokens or 1), self.heads)
        empty = torch.rand(states) < 0.25
        empty[:, :1, 0] = True
        outputs = nan_rows(states[0] * states[1], self.heads, self.value_size, self.dtype, "unaligned").normal_()
        outputs = outputs.unflatten(0, states[:2]).masked_fill_(empty[..., None], torch.nan)
        marks = torch.where(torch.rand(states) < 0.5, -torch.inf, torch.inf)
        lses = torch.where(empty, marks, torch.randn(states) * 2 + torch.randn(states[1:]) * 100)
        if self.tokens:
            outputs, lses = (x.unflatten(1, (self.batch, self.tokens)) for x in (outputs, lses))
            lses = lses.mT.contiguous()
        tolerances: dict[str, Tolerance | None] = {"out": output_tolerance(self.dtype), "lse": LSE_TOLERANCE}
        arguments = {"outputs": outputs, "lses": lses}
        return Problem("merge_attention_states", arguments, tolerances, self.dtype, pathless=True)
