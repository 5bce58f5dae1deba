"""The convolution over packed sequences, with SGLang's interface."""
