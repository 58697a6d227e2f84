"""Compare two formulas with Math-Verify, within a time limit and to a relative precision."""

import logging
import threading
from contextlib import suppress
from dataclasses import replace
from typing import Any

import math_verify
import sympy
from math_verify.errors import TimeoutException
from math_verify.utils import timeout

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it would print every completion that it gives up on

_SECONDS = 3  # for one comparison; an answer such as 9^9^9^9 is then wrong, and its group still scored
_DECIMALS, _DIGITS = 6, 4  # a rounded answer must be right to this many decimals, and to this many digits
_RANGES = (sympy.And, sympy.Lt, sympy.Le, sympy.Gt, sympy.Ge)
# Math-Verify's own removal of units would also take the t of 2t, and all that follows a first \text.
_DEFAULT = math_verify.LatexExtractionConfig()
_LATEX = replace(_DEFAULT, normalization_config=replace(_DEFAULT.normalization_config, units=False))


def are_equivalent(wanted: str, found: str) -> bool:
    # The limit is an alarm signal, which only the main thread can have.
    seconds: Any = _SECONDS if threading.current_thread() is threading.main_thread() else None
    with suppress(TimeoutException):
        gold, given = _read(wanted, seconds), _read(found, seconds)
        spellings = given[0].args if given and isinstance(given[0], sympy.FiniteSet) else ()  # as in "1/2 or 0.5"
        return _agree(gold, given, seconds) or (
            bool(spellings) and all(_agree(gold, [one], seconds) for one in spellings)
        )
    return False


def _read(latex: str, seconds: Any) -> list[Any]:
    """SymPy's reading, if there is one, and then the text that was read."""
    # Only the first match: on a formula that it cannot read, Math-Verify would settle for any part.
    parsed = math_verify.parse(rf"\boxed{{{latex}}}", [_LATEX], extraction_mode="first_match", parsing_timeout=seconds)
    ranges = parsed[0].args if parsed and isinstance(parsed[0], sympy.FiniteSet) else ()
    if len(ranges) > 1 and all(isinstance(one, _RANGES) for one in ranges) and len(parsed[0].free_symbols) == 1:
        with suppress(NotImplementedError, TypeError):  # `x < 1 or x > 3` as a union, if SymPy can solve it
            if isinstance(union := sympy.Union(*(timeout(seconds)(one.as_set)() for one in ranges)), sympy.Union):
                return [union]
    return parsed


def _agree(gold: list[Any], given: list[Any], seconds: Any) -> bool:
    def verify(zeros: int) -> bool:
        precision = {"float_rounding": max(_DECIMALS, zeros + _DIGITS), "numeric_precision": 15 + zeros}
        return math_verify.verify(gold, given, allow_set_relation_comp=True, timeout_seconds=seconds, **precision)

    if not verify(0):
        return False
    # Math-Verify's tolerance is absolute, so to it all tiny numbers are equal.
    zeros = 0 if gold[0] == given[0] else timeout(seconds)(_leading_zeros)([gold[0], given[0]])
    return zeros <= _DECIMALS - _DIGITS or (zeros < 1000 and verify(zeros))


def _leading_zeros(expressions: list[Any]) -> int:
    """Count the zeros after the decimal point, in the smallest number that any of the expressions holds."""
    trees = [sympy.ImmutableMatrix(one) if isinstance(one, sympy.MatrixBase) else one for one in expressions]
    parts = [part for tree in trees if isinstance(tree, sympy.Basic) for part in sympy.preorder_traversal(tree)]
    sizes = [abs(part.evalf()) for part in parts if isinstance(part, sympy.Expr) and part.is_number]
    return max(0, int(-sympy.log(min((size for size in sizes if size.is_Float and size > 0), default=1), 10).evalf()))
