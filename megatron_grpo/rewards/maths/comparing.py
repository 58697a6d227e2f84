"""Compare two final answers."""

import re
from decimal import Decimal
from itertools import pairwise

from megatron_grpo.rewards.maths.forms import in_one_form, is_sequence, items_of
from megatron_grpo.rewards.maths.notation import GAP, without_markup
from megatron_grpo.rewards.maths.symbolic import are_equivalent
from megatron_grpo.rewards.maths.words import DENIED, LONGEST, as_text, claims, values_of

_NUMBER = re.compile(
    r"(?a)^([-+]?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+))(?: *(?:\\times|\\cdot|\*) *10\^\{?([-+]?\d{1,3})\}?)?$"
)
_UNIT = re.compile(
    rf"(?:(?<=[\d}}])|(?<=\\pi)){GAP}*(?:[mgshL]|[cmk]m|kg|m[lL]|ft|in|mph|st|nd|rd|th|[ap]m|\\Omega|\\AA|Å)"
    r"(?:\^\{?-?[123]\}?|/[sh](?:\^\{?2\}?)?)?$|\^\{?\\circ\}? *[CF]$"
    r"|(?<=[\d}])(?: +(?:[A-Z]|[A-Za-z]{2})|[^\0-\u2fff])[^\d+*=^\\]*$"  # 25 GB, 1.6 J, 25米
)
_CLOCK = r"(?<![a-z])([ap])\.?m\b"
# Two answers differ if each has a match of one of these, and not the same one.
_CONTRASTS = [
    _CLOCK,
    r"\d_\{?(\d+)",  # a base
    r"^[^a-z]*\d[^a-z\d]*(?:(?:text|mathrm)\W+)?([cmk]?m|ft|[mk]?g)\}?$",
    r"\b[cmk]m\}?\^\{?([23])",
    r"\b(second|minute|hour|day|week|month|year)s?\b",
    r"\b(odd|even|prime|composite|north|south|east|west|older|younger|increas|decreas|maxim|minim)",
    r"\b((?:mon|tues|wednes|thurs|fri|satur|sun)day)\b",
    r"\b(january|february|march|april|may|june|july|august|september|october|november|december)\b",
]
_VARIABLE = re.compile(r"(?<![\\A-Za-z])[A-Za-z]")
_INDICES = re.compile(
    r"_(?:\{[^{}]*\}|\w+)|\^\{-1\}(?=\()"
    r"|(?<=([A-Za-z}']))(?<!\\(?:sin|cos|tan|log|exp))(?<!\\ln)[(\[](?!\1 ?[-+]).*[)\]]"  # x(x + 1) is a product
)
_OPERATION = re.compile(r"(?!\\(?:lim|sum|int|prod))(?:-|\\pi$|.*(?:[\d^!]|\|[a-z]|\\(?:sqrt|sin|cos|tan|log|ln|exp)))")


def are_equal(gold: str, given: str) -> bool:
    ours, theirs = as_text(gold), as_text(given)
    if ours == theirs or (ours.lower() == theirs.lower() and re.fullmatch("[A-Za-z]{2,}", ours)):
        return bool(ours)
    words = without_markup(gold).lower(), without_markup(given).lower()
    if max(len(gold), len(given)) > LONGEST or any(word not in words[1] for word in claims(gold)):
        return False
    for wanted, found in ((set(re.findall(pattern, one)) for one in words) for pattern in _CONTRASTS):
        if wanted and found and wanted.isdisjoint(found):
            return False
    is_clock, wanted_value = re.search(_CLOCK, " ".join(words)), values_of(gold)[0]
    if re.fullmatch(r"[-\d.,]+ +\S+", wanted_value) and not gold.endswith("$"):  # "2 m" has a unit, "$2 m$" a variable
        wanted_value = _UNIT.sub("", wanted_value)
    return any(_same_value(wanted_value, value.strip(), bool(is_clock)) for value in dict.fromkeys(values_of(given)))


def _same_value(wanted: str, found: str, is_clock: bool) -> bool:
    if not _VARIABLE.search(wanted):  # `5m` is five metres only if the gold answer has no variable
        found = _UNIT.sub("", found)
    if not wanted or not found or DENIED in wanted + found:
        return False
    if is_sequence(wanted) or (":" in found and is_sequence(found)) or (is_clock and ":" in wanted + found):
        return _terms(wanted) == _terms(found.rpartition("=")[2])
    names = [set(re.findall("[A-Z]{3,}", one)) for one in (wanted, found)]  # of angles or triangles
    shapes = {re.sub(r"[^()<>|{}]*,[^()<>|{}]*", ",", one) for one in (wanted, found)}
    if (all(names) and names[0] != names[1]) or shapes == {r"\{,}", "(,)"}:  # Math-Verify takes a set for a tuple
        return False
    if all(re.fullmatch(r"[^%]*\\%", one) for one in (wanted, found)):  # and reads no fraction as a percentage
        wanted, found = wanted.removesuffix(r"\%"), found.removesuffix(r"\%")
    wanted, found = in_one_form(wanted, found)
    return all(_holds(item, "=" in wanted) for item in items_of(found)) and _same_latex(wanted, found)


def _holds(statement: str, may_be_equation: bool) -> bool:
    """Math-Verify takes what follows the last = for the value. That suits x = 3 + 4 = 7, but not x^2 = 9 or 5 = 7."""
    first, *rest = sides = [side.strip() for side in items_of(statement, "=")]
    numbers = [side for side in sides if re.search(r"\d", _INDICES.sub("", side)) and not _VARIABLE.search(side)]
    is_unsolved = rest and not may_be_equation and first not in numbers and _OPERATION.match(_INDICES.sub("", first))
    return (not is_unsolved or _same_latex(first, rest[-1])) and all(_same_latex(*pair) for pair in pairwise(numbers))


def _same_latex(wanted: str, found: str) -> bool:
    ours, theirs = (_NUMBER.sub(_as_decimal, one.strip()) for one in (wanted, found))
    if _NUMBER.match(ours) and _NUMBER.match(theirs):
        return Decimal(ours) == Decimal(theirs)
    return ours.removesuffix(r"\%") == theirs.removesuffix(r"\%") or are_equivalent(ours, theirs)


def _as_decimal(number: re.Match[str]) -> str:
    return format(Decimal(f"{number[1].replace(',', '')}e{number[2] or 0}"), "f")


def _terms(sequence: str) -> list[str]:
    """The terms of a sequence, with their separators. 04:00 gives 4."""
    return re.findall(r"[1-9]\d*|0\b|[^\s\d,{}]", sequence.strip().removesuffix(":00"))
