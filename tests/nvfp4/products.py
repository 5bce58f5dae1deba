"""Proof that the kernel ran."""

from contextlib import contextmanager
from unittest import mock


@contextmanager
def counting_products(nvfp4):
    """Gets the number of outputs of each linear layer's product that runs, eagerly or from compiled code."""
    operation, products = nvfp4.product.linear.LINEAR, []
    run = operation.run

    def counted(call, is_eager=False):
        if not (is_eager and counted.is_within):  # a call that needs gradients comes by twice
            products.append(len(call.codes))
        counted.is_within = True
        try:
            return run(call, is_eager)
        finally:
            counted.is_within = False

    counted.is_within = False
    with mock.patch.object(operation, "run", counted):
        yield products
