"""Spares Triton's interpreter the work that changes no result."""

import dataclasses
import functools

import triton.language as tl
from triton.runtime import interpreter


def skip_needless_work():
    # It repeats each integer operation in 64 bits, for an assertion that is made only with `debug`.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    _patch_the_language_once_per_launch()


def _patch_the_language_once_per_launch():
    """At each call of a device function, Triton patches again those of `tl` and `tl.core` that its module names."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        named = frozenset(value for value in function.__globals__.values() if value is tl or value is tl.core)
        if named not in patched:
            patched[named] = patch(function)
        return patched[named]

    @functools.wraps(launch)
    def launch_afresh(*arguments, **options):
        patched.clear()  # the last launch undid its patches
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
