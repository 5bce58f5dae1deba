"""What SGLang needs beyond a function of ours in place of its own. `dropin.aliases.sglang` puts these in."""
