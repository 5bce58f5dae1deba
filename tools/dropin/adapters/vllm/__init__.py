"""What vLLM needs beyond a function of ours in place of its own. `dropin.aliases.vllm` puts these in."""
