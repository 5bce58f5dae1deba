"""Sizes that may change between the calls that one plan serves.

A `Size` acts as the integer that it is in the call being planned, and remembers how it was computed. Arithmetic gives
another `Size`, which each later call computes afresh. Whatever else looks at one, such as a comparison or `range`,
leaves a *guard*: a condition that a later call must meet to use the plan. So a check can never be skipped for a call
that would have failed it.
"""

import numbers
import operator
from collections.abc import Callable
from typing import Any

_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}


class Guards:
    def __init__(self) -> None:
        # In the order met, since one may keep the next from dividing by zero.
        self.conditions: dict[Any, str] = {}
        self.fixed: set[str] = set()  # the expressions that a guard holds to one value
        self.computed: set[str] = set()  # every expression that arithmetic has made
        self._bounds: dict[tuple[str, str], int] = {}

    def add(self, condition: str) -> None:
        self.conditions[condition] = condition

    def bound(self, size: "Size", symbol: str, limit: int) -> None:
        """By one of <, <=, > and >=. Only the tightest bound on each side is kept."""
        side, limit = symbol[0], limit + {"<": -1, ">": 1}.get(symbol, 0)
        if side == "<" or limit > 0 or size.may_be_negative:
            key = size.text, side
            self._bounds[key] = (min if side == "<" else max)(limit, self._bounds.get(key, limit))
            self.conditions[key] = f"{size.text} {side}= {self._bounds[key]}"


def _arithmetic(symbol: str, function: Callable[[Any, Any], int], neutral: int | None, reflected: bool = False) -> Any:
    def apply(self: "Size", other: Any) -> Any:
        if not isinstance(other, (int, Size)):
            return function(other, int(self)) if reflected else function(int(self), other)
        left, right = (known(other), known(self)) if reflected else (known(self), known(other))
        value = function(_value(left), _value(right))
        if not (isinstance(left, Size) or isinstance(right, Size)):
            return value
        if not isinstance(known(other), Size) and known(other) == neutral:
            return self
        text = f"({expression(left)} {symbol} {expression(right)})"
        self.guards.computed.add(text)
        signed = any(side.may_be_negative if isinstance(side, Size) else side < 0 for side in (left, right))
        return Size(value, text, self.guards, signed or symbol == "-")

    return apply


def _comparison(symbol: str, function: Callable[[Any, Any], bool]) -> Any:
    def compare(self: "Size", other: Any) -> Any:
        if not isinstance(other, (int, Size)):
            return function(int(self), other) if isinstance(other, numbers.Real) else NotImplemented
        outcome = function(self.value, _value(other))
        left, right = expression(self), expression(other)
        changing = [side for side in (self, other) if isinstance(known(side), Size)]
        if changing and left != right:
            held = symbol if outcome else _OPPOSITES[symbol]
            if held[0] in "<>" and not isinstance(known(other), Size):
                self.guards.bound(self, held, known(other))
            else:
                self.guards.add(f"{left} {held} {right}")
            if held == "==" and len(changing) == 1:
                self.guards.fixed.add(expression(changing[0]))
        return outcome

    return compare


@numbers.Integral.register
class Size:
    __slots__ = ("guards", "may_be_negative", "text", "value")

    def __init__(self, value: int, text: str, guards: Guards, may_be_negative: bool = True) -> None:
        self.value, self.text, self.guards, self.may_be_negative = value, text, guards, may_be_negative

    __add__, __radd__ = _arithmetic("+", operator.add, 0), _arithmetic("+", operator.add, 0, True)
    __sub__, __rsub__ = _arithmetic("-", operator.sub, 0), _arithmetic("-", operator.sub, None, True)
    __mul__, __rmul__ = _arithmetic("*", operator.mul, 1), _arithmetic("*", operator.mul, 1, True)
    __floordiv__ = _arithmetic("//", operator.floordiv, 1)
    __rfloordiv__ = _arithmetic("//", operator.floordiv, None, True)
    __mod__, __rmod__ = _arithmetic("%", operator.mod, None), _arithmetic("%", operator.mod, None, True)
    __or__, __ror__ = _arithmetic("|", operator.or_, 0), _arithmetic("|", operator.or_, 0, True)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)

    def __neg__(self) -> Any:
        return 0 - self

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        """Holds the plan to this one value."""
        operator.eq(self, self.value)
        return self.value

    def __hash__(self) -> int:
        return hash(int(self))

    def __pow__(self, exponent: float) -> Any:
        return int(self) ** exponent

    def __truediv__(self, divisor: Any) -> float:
        return int(self) / divisor

    def __rtruediv__(self, dividend: Any) -> float:
        return dividend / int(self)

    def bit_length(self) -> int:
        return int(Size(self.value.bit_length(), f"({expression(self)}).bit_length()", self.guards))

    def __repr__(self) -> str:
        """For messages. It leaves no guard, so nothing may be decided by it."""
        return str(self.value)


def _scalar_comparison(symbol: str, function: Callable[[Any, Any], bool]) -> Any:
    def compare(self: "Scalar", bound: float) -> bool:
        outcome = function(self.value, float(bound))
        # Python has no literal for infinity, and a comparison with NaN has no opposite.
        condition = f"{self.text} {symbol} {float(bound)!r}".replace("inf", "1e999")
        self.guards.add(condition if outcome else f"not {condition}")
        return outcome

    return compare


@numbers.Real.register
class Scalar:
    """A float that may change. A plan can only multiply it, compare it with a constant, and hand it to a step."""

    def __init__(self, value: float, text: str, guards: Guards) -> None:
        self.value, self.text, self.guards = value, text, guards

    __eq__, __ne__ = _scalar_comparison("==", operator.eq), _scalar_comparison("!=", operator.ne)
    __lt__, __le__ = _scalar_comparison("<", operator.lt), _scalar_comparison("<=", operator.le)
    __gt__, __ge__ = _scalar_comparison(">", operator.gt), _scalar_comparison(">=", operator.ge)

    def __mul__(self, factor: Any) -> "Scalar":
        """By another, or by a finite constant."""
        value, text = (factor.value, factor.text) if isinstance(factor, Scalar) else (factor, repr(float(factor)))
        return Scalar(self.value * value, f"({self.text} * {text})", self.guards)

    __rmul__ = __mul__

    def __bool__(self) -> bool:
        return self != 0

    def __repr__(self) -> str:
        return str(self.value)


def _value(size: Any) -> int:
    return size.value if isinstance(size, Size) else size


def known(size: Any) -> Any:
    """A plain integer, if the guards leave it only one value."""
    return size.value if isinstance(size, Size) and size.text in size.guards.fixed else size


def expression(size: Any) -> str:
    """The Python that computes it."""
    size = known(size)
    return size.text if isinstance(size, (Size, Scalar)) else str(int(size))


def cdiv(dividend: int, divisor: int) -> int:
    return (dividend + (divisor - 1)) // divisor


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length() if size > 1 else 1
