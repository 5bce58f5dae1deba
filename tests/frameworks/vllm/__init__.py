def platform():
    """The entry point by which vLLM finds the tests' platform, in every process."""
    return "tests.frameworks.vllm.host.HostPlatform"
