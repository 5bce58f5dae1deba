"""What is compiled for every target, and what its binaries are held to."""

import re

from dropin.suites.flash_mla.caches import Append, Dequantize, Quantize
from dropin.suites.flash_mla.cases import Decode, Into, Prefill, Scope
from dropin.suites.flash_mla.dense import Dense, DenseFp8
from dropin.suites.flash_mla.varlen import Varlen

from . import format_cases
from .format_cases import ragged
from .shorthands import BF16, FP16, WIDE, plain, trained

SPILL_BUDGETS = {"latent_attention": (32, 175)}
SPILL_BUDGETS |= dict.fromkeys(("attend_queries", "differentiate_queries", "differentiate_keys"), (0, 0))
SPILL_BUDGETS |= dict.fromkeys(("attend_short", "differentiate_short", "clear_counter", "widen_queries"), (0, 0))
SPILL_BUDGETS |= dict.fromkeys(("weigh_token", "merge_shares"), (0, 0))
SPILL_BUDGETS |= {"scatter_tokens": (0, 32), "sum_query_gradient": (0, 0)}
SPILL_BUDGETS |= {"attend_share": (40, 155)}

STACK_BUDGETS = dict.fromkeys(("merge_partials", "merge_parts", "merge_splits"), (0, 0))
STACK_BUDGETS |= {"attend_steps": (160, 0), "differentiate_queries": (144, 64), "differentiate_keys": (144, 64)}
# On NVIDIA, the first two take only the calls that its Gluon paths decline.
STACK_BUDGETS |= {"attend_split": (1120, 0), "attend_part": (400, 0), "add_key_gradients": (544, 0)}

# A call with few keys cuts their loops into parts.
SWEPT_VARIANTS = {("portable", "differentiate_keys"): 2}

WIDE_VARLEN = Varlen([(2, 2)], dims=WIDE)
ROPE_APART = [Dense([999], leftpad=[9], rope_apart=True), plain(1, 1, 16, 576, Scope(2048), rope_apart=True)]
IN_ROUNDS = [
    Dense([16000] + [1] * 50, heads=128, batch_invariant=True),
    DenseFp8(Dense([64000] + [1] * 50, 2, batch_invariant=True)),
]


def ampere_cases(arch):
    """V32 fills shared memory the furthest. To save time, one target stands for all in the other formats."""
    cases = [Prefill(1, 64, 576, 64), Decode(1, 1, 64, 576, Scope(2048)), DenseFp8(Dense([999]))]
    if arch != "sm_100":  # whose varlen is portable
        cases += [Varlen([(2, 2)], dims=(256, 256)) if arch == "sm_120" else WIDE_VARLEN]
    if arch == "sm_89":
        cases += [*format_cases.COMPILED["hopper"], Decode(1, 1, 32, 512, Scope(64), ragged(64)), *ROPE_APART]
        cases += [Dense([999], 4, dtype=FP16, batch_invariant=True), IN_ROUNDS[0]]
    return cases


def compiled_calls(kernel, path):
    if path == "ampere":
        return [case.build(kernel) for case in ampere_cases(kernel._runtime.device.describe_device(None).arch)]
    if path == "hopper":
        # Every format, whole and split: some fill shared memory to within a few bytes. Neither the dtype nor an
        # extra cache changes what they take of it.
        sizes = [(576, 64), (576, 2048), (512, 2048), (512, 64)]
        cases = [Prefill(1, 64, d, topk, dtype=FP16 if d == 512 else BF16) for d, topk in sizes]
        cases += [Decode(1, 1, 64, d, Scope(topk), ragged(64) if d == 512 else None) for d, topk in sizes]
        cases += [Dense([999]), plain(1, 1, 64, 576, Scope(2048), ragged(64)), trained(1, 128, 576, 64), WIDE_VARLEN]
        cases += [Varlen([(2, 2000)], 4, 1, (128, 96)), Varlen([(2, 2)] * 99, 8, 8, (64, 64))]
        cases += [*ROPE_APART, *(DenseFp8(Dense([99999, 1, 1], s_q)) for s_q in (1, 2, 4))]
        invariant = Dense([999], batch_invariant=True)
        cases += [invariant, DenseFp8(invariant), Decode(1, 1, 64, 576, Scope(2048), batch_invariant=True)]
        cases += IN_ROUNDS
        cases += [Into(Prefill(2, 16, 576, 2048, in_base_2=True), spare_heads=48), *format_cases.COMPILED[path]]
        return [case.build(kernel) for case in cases]
    cases = [
        Prefill(1, 128, 576, 2048),
        Into(Prefill(2, 16, 512, 64, lengths="ragged", sink=False, dtype=FP16, in_base_2=True), spare_heads=1),
        Decode(1, 2, 128, 576, Scope(2048)),
        Decode(2, 2, 64, 512, Scope(128, 256), ragged(512, 2)),
    ]
    cases += [Dense([999], 2, 64), trained(1, 128, 576, 2048), WIDE_VARLEN]
    cases += [Decode(2, 1, 16, 576, Scope(64, misalignment=1)), Quantize(1, 2, 512), Dequantize(1, 2, 576), Append(1)]
    cases += [*ROPE_APART, DenseFp8(Dense([999]))]
    # To save time, only NVIDIA with and without an instruction for FP8, the second short of shared memory, and AMD.
    if kernel._runtime.device.describe_device(None).arch in ("sm_90", "sm_86", "gfx942"):
        cases += format_cases.COMPILED[path]
    return [case.build(kernel) for case in cases]


def check_binary(binary):
    """Triton before 3.9 cannot give PTX a buffer's address, so the kernels work out where their buffers lie."""
    placed = {int(offset) for offset in re.findall(r"@global_smem, i\d+ (\d+)", binary.asm["llir"])}
    if binary.name == "scatter_tokens":
        heads = 128 if binary.metadata.shared > 128 * 1024 else 64
        tiles, rest = heads * 1024, heads * 1536
        slots = rest + heads * 128 * (binary.metadata.shared > rest + heads * 128)
        assert {tiles, rest, slots} <= placed, sorted(placed)
        assert min(offset for offset in placed if offset > slots) >= slots + 1024, "Triton's own buffers come last"
        assert "scatter_tokens_param_0[128]" in binary.asm["ptx"]
    if binary.name == "attend_share":
        assert 2 * (binary.metadata.shared + 1024) <= 228 * 1024, "two programs must fit on a multiprocessor"
    if binary.name == "latent_attention":
        slots, panels, sliver = 3 * 65536, 4 * 8192, 2048
        has_sliver = binary.metadata.shared > slots + panels + sliver
        assert {slots, slots + panels, slots + panels + has_sliver * sliver} <= placed, sorted(placed)


def swept_calls(kernel):
    for batch, topk, tokens in ((1, 2048, 64), (2, 64, 1), (3, 65, 999), (16, 2048, 4096), (67, 1, 64), (256, 512, 64)):
        yield Prefill(batch, 128, 576, topk, tokens).build(kernel)
        yield Decode(batch, 2, 128, 576, Scope(topk, tokens=tokens)).build(kernel)
        yield Dense([tokens] * min(batch, 17), 2, 64).build(kernel)
        yield Varlen([(batch, 1)] * min(batch, 17), dims=WIDE).build(kernel)
