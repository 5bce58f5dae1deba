"""The indexer's part of DeepGEMM, and of its forks. Its products are left alone."""

from collections.abc import Callable
from functools import wraps
from numbers import Integral
from types import ModuleType, NoneType
from typing import Any

from .alias import Alias, cuda_major
from .handing_back import positional_names


def faster_on_blackwell() -> str | None:
    return "DeepGEMM's logits run on this GPU's own tensor cores" if cuda_major() == 10 else None


class Schedules:
    """Keeps our schedules from one library's paged kernel, which would trust them. Ours reads none.

    So the library makes every schedule that it can. Servers copy a schedule into buffers of their own, and it cannot be
    told later whose it is: once we have made one, no paged call goes back.
    """

    def __init__(self) -> None:
        self.refusals: dict[tuple, str] = {}

    def maker(self, kernel: ModuleType, original: Any) -> Callable[..., Any]:
        def get_paged_mqa_logits_metadata(context_lens: Any, block_kv: int, num_sms: int, indices: Any = None) -> Any:
            # Older releases take no `indices`.
            arguments = (context_lens, block_kv, num_sms, *([] if indices is None else [indices]))
            kind = (getattr(context_lens, "shape", ())[1:], block_kv, indices is None)
            if (refusal := self.refusals.get(kind)) is None:
                try:
                    return original(*arguments)
                except Exception as error:  # for want of nvcc, or of a kernel for this GPU or page size
                    refusal = repr(error)
            schedule = kernel.get_paged_mqa_logits_metadata(*arguments)
            self.refusals[kind] = refusal
            return schedule

        return get_paged_mqa_logits_metadata if original else kernel.get_paged_mqa_logits_metadata

    def guard(self, original: Any) -> Callable[..., Any]:
        @wraps(original)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if self.refusals:
                why = next(iter(self.refusals.values()))
                raise NotImplementedError(f"only DeepGEMM could take this call, and it made no schedule: {why}")
            return original(*args, **kwargs)

        return guarded


def float32_only(logits_dtype: Any) -> None:
    import torch

    if logits_dtype not in (None, torch.float32):
        raise NotImplementedError(f"logits_dtype must be torch.float32, got {logits_dtype}")


def _by_name(options: tuple, names: list[str], known: tuple[str, ...]) -> dict[str, Any]:
    """The generations of `fp8_fp4_*` put their options in different places. Without `names`, the types tell which.

    `known` are those that the function takes, with its one tensor last.
    """
    found = names[: len(options)] if names else [_name_by_type(option, known[-1]) for option in options]
    if len(set(found).intersection(known)) < len(options):
        raise NotImplementedError(f"ours cannot tell what the options by position mean, got {options}")
    return dict(zip(found, options, strict=True))


def _name_by_type(option: Any, tensor_name: str) -> str:
    """Empty where the type tells nothing."""
    import torch

    if isinstance(option, torch.Tensor):
        # A width in a tensor must not pass for a schedule, which ours does not read.
        return tensor_name if (option.ndim == 1 if tensor_name == "indices" else option.numel() > 1) else ""
    kinds = {bool: "clean_logits", Integral: "max_seqlen_k", torch.dtype: "logits_dtype", NoneType: tensor_name}
    return next((name for kind, name in kinds.items() if isinstance(option, kind)), "")


def _fp8_queries(q: Any) -> Any:
    if not isinstance(q, tuple | list) or len(q) != 2:
        raise TypeError(f"q must be a pair of values and scales, got {type(q).__name__}")
    if q[1] is not None:
        raise NotImplementedError("q's scales must be None, since ours takes neither MXFP4 nor MXFP8")
    return q[0]


def _prefill(kernel: ModuleType, original: Any) -> Callable[..., Any]:
    """SGLang's fork has shorter names for the ranges."""

    def fp8_mqa_logits(
        q: Any, kv: Any, weights: Any, ks: Any, ke: Any, clean_logits: bool = False, max_seqlen_k: int = 0
    ) -> Any:
        return kernel.fp8_mqa_logits(q, kv, weights, ks, ke, clean_logits, max_seqlen_k)

    return fp8_mqa_logits if original and "ks" in positional_names(original) else kernel.fp8_mqa_logits


def _later_prefill(kernel: ModuleType, original: Any) -> Callable[..., Any]:
    names = positional_names(original)[5:] if original else []

    def fp8_fp4_mqa_logits(
        q: Any,
        kv: Any,
        weights: Any,
        cu_seq_len_k_start: Any,
        cu_seq_len_k_end: Any,
        *options: Any,
        clean_logits: bool | None = None,
        max_seqlen_k: int = 0,
        logits_dtype: Any = None,
        schedule_meta: Any = None,
    ) -> Any:
        given = _by_name(options, names, ("clean_logits", "max_seqlen_k", "logits_dtype", "schedule_meta"))
        float32_only(given.get("logits_dtype", logits_dtype))
        clean, width = given.get("clean_logits", clean_logits), given.get("max_seqlen_k", max_seqlen_k)
        ranges = (cu_seq_len_k_start, cu_seq_len_k_end)
        # The older generation cleans by default, and the newer, which always has a width, never.
        return kernel.fp8_mqa_logits(
            _fp8_queries(q), kv, weights, *ranges, not width if clean is None else clean, width
        )

    return fp8_fp4_mqa_logits


def _later_decode(kernel: ModuleType, original: Any) -> Callable[..., Any]:
    names = positional_names(original)[7:] if original else []

    def fp8_fp4_paged_mqa_logits(
        q: Any,
        kv_cache: Any,
        weights: Any,
        context_lens: Any,
        block_table: Any,
        schedule_meta: Any,
        max_context_len: int,
        *options: Any,
        clean_logits: bool = False,
        logits_dtype: Any = None,
        indices: Any = None,
    ) -> Any:
        given = _by_name(options, names, ("clean_logits", "logits_dtype", "indices"))
        float32_only(given.get("logits_dtype", logits_dtype))
        return kernel.fp8_paged_mqa_logits(
            _fp8_queries(q), kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len,
            given.get("clean_logits", clean_logits), given.get("indices", indices),
        )  # fmt: skip

    return fp8_fp4_paged_mqa_logits


SCHEDULES = Schedules()
_PAGED = ("fp8_paged_mqa_logits", "fp8_fp4_paged_mqa_logits")
_NAMES = ("fp8_mqa_logits", "fp8_fp4_mqa_logits", *_PAGED, "get_paged_mqa_logits_metadata")

ALIASES = {
    "deep_gemm": Alias(
        "indexer",
        _NAMES,
        ("get_num_sms",),
        adapters={
            "fp8_mqa_logits": _prefill,
            "fp8_fp4_mqa_logits": _later_prefill,
            "fp8_fp4_paged_mqa_logits": _later_decode,
            "get_paged_mqa_logits_metadata": SCHEDULES.maker,
        },
        left=dict.fromkeys(_NAMES, (faster_on_blackwell,)),
        guards=dict.fromkeys(_PAGED, SCHEDULES.guard),
        stand_in=True,
        # Each takes `import deep_gemm` as proof of its products, and vLLM would prefer it to the copy that it ships.
        would_mislead=("sglang", "vllm"),
        varies=True,
    )
}
