"""kv's gradient is summed by atomics and need not repeat bitwise, so it cannot join the shared parity cases."""

from importlib import import_module

import pytest
import torch

from dropin.parity import bits
from dropin.paths import taking
from dropin.problem import OUTPUT_GRADIENT, judge, make_problem, poisoned_allocations
from dropin.suites.flash_mla.cases import Prefill

from .shorthands import trained

SMALL = trained(2, 16, 576, 20, s_kv=30)

CASES = {
    "ragged": trained(6, 13, 576, 130, lengths="ragged", strides="strided"),
    "h128": trained(1, 128, 576, 70, s_kv=9, invalid=False),
    "fp16-d512": trained(2, 17, 512, 40, dtype=torch.float16, scale=-0.3),
    "kv-alone": Prefill(2, 3, 512, 20, sink=False, strides="unaligned", differentiated=("kv",)),
    "sink-alone": Prefill(4, 15, 512, 20, differentiated=("attn_sink",)),
    "long-list": trained(1, 16, 512, 2200, s_kv=40, invalid=False),
    "k0": trained(2, 3, 576, 0),
    "no-keys": trained(2, 3, 576, 5, s_kv=0),
}
GPU_CASES = {
    **{f"many-h{h}": trained(301, h, 576, 300, lengths="ragged") for h in (16, 64, 128, 130)},
    "many-d512": trained(301, 128, 512, 1024, strides="strided"),
    "many-fp16": trained(150, 128, 576, 130, dtype=torch.float16),
    "many-zero-scale": trained(150, 128, 576, 130, scale=0.0),
    "many-short": trained(1000, 128, 576, 256, lengths="short"),
    "many-on-few-keys": trained(301, 128, 576, 256, s_kv=9),
    "many-q-alone": Prefill(150, 16, 576, 300, differentiated=("q",)),
    "many-kv-alone": Prefill(150, 100, 576, 500, 16384, differentiated=("kv",)),
    "many-d512-h5": trained(150, 5, 512, 900, 100000, lengths="ragged"),
    "many-long-lists": trained(150, 64, 576, 4500, 20000, lengths="ragged"),
    "several-rounds": trained(600, 128, 576, 2048, 32768),
}


@pytest.mark.parametrize("name", [*CASES, *(pytest.param(name, marks=pytest.mark.gpu) for name in GPU_CASES)])
def test_gradients_match_the_reference(mla, device, path, name):
    problem = make_problem(name, (CASES | GPU_CASES)[name], mla, device)
    with taking(path) as taken, poisoned_allocations():
        results = problem.call(mla)
        repeated = problem.call(mla) if device == "cuda" else results
    assert taken in problem.allowed_paths(path)
    judge(mla, problem, results)
    for output, first, second in zip(problem.outputs, results, repeated, strict=True):
        assert output == "dkv" or torch.equal(bits(first), bits(second)), output


def test_rounds_may_have_one_token_and_passes_one_block_or_none(mla, device, path, monkeypatch, fresh_plans):
    monkeypatch.setattr(mla.latent_backward.launches, "SCRATCH_PER_MULTIPROCESSOR", 1)
    for name in ("RESIDENT_BYTES", "MIN_BLOCKS_PER_PASS"):
        monkeypatch.setattr(import_module(f"{mla.__name__}.latent_backward.portable.plan"), name, 1)
    problem = make_problem("rounds", trained(3, 128 if device == "cuda" else 16, 576, 140, s_kv=50), mla, device)
    with taking(path), poisoned_allocations():
        judge(mla, problem, problem.call(mla))


def test_lse_has_a_gradient_and_max_logits_has_none(mla, device, path):
    arguments = make_problem("lse", SMALL, mla, device).arguments
    del arguments[OUTPUT_GRADIENT]

    def gradients(api, dtype):
        leaves = {name: arguments[name].to(dtype).clone().requires_grad_() for name in ("q", "kv")}
        out, max_logits, lse = api.flash_mla_sparse_fwd(**arguments | leaves)
        assert not max_logits.requires_grad
        return torch.autograd.grad(lse.sum() + out.sum(), list(leaves.values()))

    with taking(path):
        ours = gradients(mla, torch.bfloat16)
    for gradient, exact in zip(ours, gradients(mla.reference, torch.float64), strict=True):
        assert (gradient - exact).norm() < 4e-3 * exact.norm()


def test_deterministic_mode_refuses_the_gradient_of_kv_alone(mla, device):
    problem = make_problem("deterministic", SMALL, mla, device)
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="flash_mla_sparse_fwd's kv does not have a deterministic"):
            problem.call(mla)
        problem.differentiated = ("q", "attn_sink")
        assert problem.call(mla)[3].isfinite().all()
    finally:
        torch.use_deterministic_algorithms(False)


def test_training_compiles_to_one_graph(mla, device, path, compile_whole):
    problem = make_problem("compiled", SMALL, mla, device)
    with taking(path):
        judge(mla, problem, problem.call_function(compile_whole(mla.flash_mla_sparse_fwd)))


@pytest.mark.gpu
def test_memory_does_not_grow_with_the_pairs_of_tokens_and_keys(mla, path):
    problem = make_problem("memory", trained(2048, 16, 576, 16384), mla, "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with taking(path):
        results = problem.call(mla)
    scratch = torch.cuda.max_memory_allocated() - before - sum(result.nbytes for result in results)
    multiprocessors = torch.cuda.get_device_properties().multi_processor_count
    assert scratch < ((4 * multiprocessors + 16) << 20) + problem.arguments["indices"].nbytes
