"""Every call that vLLM makes to a function that we replace is one that ours takes."""

from tests.frameworks.calls import calls_to, is_defined


def test_the_vendored_decode_is_called():
    target = "vllm.third_party.flashmla.flash_mla_interface.flash_mla_with_kvcache"
    assert is_defined(target) and calls_to("vllm", [target])
