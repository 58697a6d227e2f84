"""Put two values in the same form, where Math-Verify knows only one of the forms that they may take."""

import math
import re
import string
from itertools import product

from megatron_grpo.rewards.maths.notation import GAP, Rules, rewrite

_GREATER = re.compile(r"(>|\\geq?(?:slant)?(?![a-z]))")
_SIGN = re.compile(r"\\(pm|mp)(?![a-z])")
_MATRIX = re.compile(r"\\begin\{[pb]matrix\}((?:(?!\\begin).)*?)(?:\\\\ *)?\\end\{[pb]matrix\}")
_LETTER = re.compile(r"\\(?:begin|end|operatorname|math\w+)\{\w+\}|\\[A-Za-z]+|_\{[^{}]*\}|_\w|([A-Za-z])")
_SEQUENCE = re.compile(r"\d+(?:-\d+)+|\d+(?: ?[:/] ?\d+){2,}|[A-Z](?: ?[A-Z]|\d)+|[A-Z](?:-[A-Z]){2,}|[a-z]{4,}")
_FRAMES: Rules = [
    (r"\( *[a-z](?: *, *[a-z])+ *\) *(?:=|\\in) *(?=\(|\\\{)|^[A-Za-z]\(\w\) *\\in(?![a-z]) *", ""),  # (x, y) =
    (r"(?<=[)\]])\^\{? ?(?:T|\\top) ?\}?$", ""),
    (
        r"(?:\\\{ *\\begin\{array\} *\{\w+\}|\\begin\{cases\})([^&]*?)\\end\{\w+\}",
        lambda m: re.sub(r",? *\\\\", ", ", m[1]),
    ),
    (r"^\\\{ *[a-z] *(?:\\in *(?:\\mathbb)? *\{?R\}? *)?(?:[|:]|\\mid)(.*)\\\}$", r"\1"),  # {x | 0 < x < 2}
]


def in_one_form(wanted: str, found: str) -> tuple[str, str]:
    wanted, found = (_with_signs_listed(_as_tuples(_ascending(rewrite(one, _FRAMES)))) for one in (wanted, found))
    if (r"\begin" in wanted) != (r"\begin" in found):
        wanted, found = _MATRIX.sub(_matrix_as_tuple, wanted), _MATRIX.sub(_matrix_as_tuple, found)
    ours, theirs = (re.match(r"[fghP]\(([a-z])\) *=", one) for one in (wanted, found))
    if ours and theirs and ours[1] not in _LETTER.findall(found):
        found = _renamed(found, {theirs[1]: ours[1]})  # f(n) = n^2 is f(x) = x^2
    # Math-Verify reads R as r, cannot read E_1 or I_0, and knows the imaginary unit only as I.
    both, used = f"{wanted} {found}", [set(_LETTER.findall(one)) - {""} for one in (wanted, found)]
    clashing = {one.upper() for letters in used for one in letters if one.swapcase() in letters}
    spare = sorted(set(string.ascii_lowercase) - set("deifg") - {one.lower() for letters in used for one in letters})
    names = dict(zip(sorted(clashing | set(re.findall("([EI])_", both))), spare, strict=False))
    names |= {} if re.search(r"i_|_\{i", both) else {"i": " I "}
    return _renamed(wanted, names), _renamed(found, names)


def is_sequence(value: str) -> bool:
    """Whether it is a time, a date, a range or an order of letters, which would be read as a sum or a product."""
    if clock := re.fullmatch(r"([012]?\d) ?: ?([0-5]\d)", value):  # a ratio would be in lowest terms
        return clock[2][0] == "0" or math.gcd(int(clock[1]), int(clock[2])) > 1
    letters = re.fullmatch(r"[A-Z](?: ?, ?[A-Z])+", value) and re.findall("[A-Z]", value)
    is_ordered = letters and letters != sorted(letters)
    return bool(is_ordered or _SEQUENCE.fullmatch(value))


def items_of(latex: str, separator: str = ",") -> list[str]:
    """Split at each separator that stands outside brackets."""
    items, depth = [""], 0
    for token in re.findall(rf"{GAP}|\d,(?=\d{{3}}\b)|.", latex):
        depth += (token in "([{") - (token in ")]}")
        items[-1:] = [items[-1], ""] if token == separator and not depth else [items[-1] + token]
    return items


def _as_tuples(latex: str) -> str:
    """p = 5, q = 2, p = 7, q = 2 as (5, 2), (7, 2)."""
    items = [item.partition("=") for item in items_of(latex)]
    width = len(set(names := [name.strip() for name, _, value in items if value]))
    if not 1 < width < len(items) or names != names[:width] * (len(items) // width) or len(names) < len(items):
        return latex
    rows = (items[start : start + width] for start in range(0, len(items), width))
    return ", ".join(f"({', '.join(value for _, _, value in row)})" for row in rows)


def _ascending(latex: str) -> str:
    """Write a > b > c as c < b < a."""
    if len(parts := _GREATER.split(latex)) < 5 or re.search(r"[<,=]|\\le", latex):
        return latex
    return " ".join(_GREATER.sub(lambda sign: "<" if sign[0] == ">" else r"\le", part) for part in reversed(parts))


def _with_signs_listed(latex: str) -> str:
    """Signs are independent of each other, unless one is ∓."""
    values = []
    for item in items_of(re.sub(r"^\\\{((?:(?!\\\{).)*)\\\}$", r"\1", latex)):
        if len(signs := _SIGN.findall(item)) > 3:  # each doubles the list
            return latex
        linked = [["+" if sign == upper else "-" for sign in signs] for upper in ("pm", "mp")]
        for choice in linked if "mp" in signs else product("+-", repeat=len(signs)):
            values.append("".join(map("".join, zip(_SIGN.split(item)[::2], (*choice, ""), strict=True))))
    return ", ".join(values) if _SIGN.search(latex) else latex


def _matrix_as_tuple(matrix: re.Match[str]) -> str:
    rows = [row.replace("&", ", ") for row in matrix[1].split(r"\\")]
    return f"({', '.join(rows)})" if len(rows) == 1 or "&" not in matrix[1] else f"[[{'], ['.join(rows)}]]"


def _renamed(latex: str, names: dict[str, str]) -> str:
    return _LETTER.sub(lambda match: names.get(match[1], match[0]), latex)
