"""Dense decode in plain FP8, beyond the shared tests."""

import pytest
import torch

from dropin.paths import taking, watching_launches
from dropin.problem import make_problem
from dropin.suites.flash_mla.dense import Dense, DenseFp8

E4M3 = torch.float8_e4m3fn


def test_one_key_gives_its_value_and_its_score(mla, device, path):
    q, cache = torch.full((1, 1, 2, 576), 0.5, device=device), torch.full((1, 64, 1, 576), 3.0, device=device)
    table, lengths = (torch.tensor(x, dtype=torch.int32, device=device) for x in ([[0]], [1]))
    descales = {"descale_q": torch.tensor(0.25, device=device), "descale_k": torch.tensor([2.0], device=device)}
    metadata = mla.get_mla_metadata_dense_fp8(lengths, 2, 1)
    with taking(path):
        out, lse = mla.flash_mla_with_kvcache_fp8(
            q.to(E4M3), cache.to(E4M3), table, lengths, 512, *metadata, **descales
        )
    assert out.dtype == torch.bfloat16 and out.unique().tolist() == [6.0]
    assert lse.flatten().tolist() == pytest.approx([576 * 0.125 * 6 / 24] * 2)


@pytest.mark.parametrize("as_vllm", [False, True])
@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("descale_q", lambda _: None, "descale_q must be a tensor"),
        ("descale_k", lambda _: None, "descale_k must be a tensor"),
        ("descale_k", lambda x: x.repeat(2), r"descale_k must have shape \[1\], got \[2\]"),
        ("q", lambda x: x.bfloat16(), "q must be .*float8_e4m3fn.*got torch.bfloat16"),
        ("k_cache", lambda x: x.view(torch.float8_e5m2), "k_cache must be .*got torch.float8_e5m2"),
    ],
)
def test_half_of_a_call_in_fp8_is_refused(mla, device, as_vllm, name, spoil, message):
    problem = make_problem("refused", DenseFp8(Dense([3, 5], heads=2), as_vllm), mla, device)
    with watching_launches(lambda _: pytest.fail("launched")), pytest.raises((TypeError, ValueError), match=message):
        problem.call(mla, **{name: spoil(problem.arguments[name])})
