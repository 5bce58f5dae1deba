"""What every kernel needs: checks, plans, the choice of path, and launches.

A Hub kernel cannot import a sibling, so each holds a copy of this package. Edit `runtime/`, then run `make sync`.
The Gluon helpers (`gluon`, `ring`, `ptx`) are imported by name, from fast paths only.
"""

from .checks import (
    ANY_FLOAT,
    ANY_INTEGER,
    UnsupportedError,
    UnsupportedTypeError,
    check_integer,
    check_number,
    check_strided,
    check_tensor,
    checked_flag,
)
from .device import INTERPRETED, Device
from .operand import AnyTensor, Operand, is_aligned, is_tensor, packed
from .operation import Operation
from .paths import Paths
from .plan import Choice, Plan
from .rehearsal import explain, warm_up
from .sizes import Scalar, cdiv, next_power_of_2
from .steps import Descriptor, Options, unaligned, varying
from .strided import Strided, address

__all__ = [
    "ANY_FLOAT",
    "ANY_INTEGER",
    "INTERPRETED",
    "AnyTensor",
    "Choice",
    "Descriptor",
    "Device",
    "Operand",
    "Operation",
    "Options",
    "Paths",
    "Plan",
    "Scalar",
    "Strided",
    "UnsupportedError",
    "UnsupportedTypeError",
    "address",
    "cdiv",
    "check_integer",
    "check_number",
    "check_strided",
    "check_tensor",
    "checked_flag",
    "explain",
    "is_aligned",
    "is_tensor",
    "next_power_of_2",
    "packed",
    "unaligned",
    "varying",
    "warm_up",
]
