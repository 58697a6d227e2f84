"""Put two values in the same form, where Math-Verify knows only one of the forms that they may take."""

import re
import string
from itertools import product

from megatron_grpo.rewards.notation import GAP

_MOST_SIGNS = 3  # each ± doubles the list
_SIZES = re.compile(r"\\(?:left|right)(?=\\?[()\[\]{}])")
_SET = re.compile(r"\\\{((?:(?!\\\{).)*)\\\}")
_SET_BUILDER = re.compile(r"\\\{ *[a-z] *(?:\\in *(?:\\mathbb)? *\{?R\}? *)?[|:](.*)\\\}")
_GREATER = re.compile(r"(>|\\geq?(?:slant)?(?![a-z]))")
_SIGN = re.compile(r"\\(pm|mp)(?![a-z])")
_MATRIX = re.compile(r"\\begin\{[pb]matrix\}((?:(?!\\begin).)*?)(?:\\\\ *)?\\end\{[pb]matrix\}")
_LETTER = re.compile(r"\\(?:begin|end|operatorname|math\w+)\{\w+\}|\\[A-Za-z]+|_\{[^{}]*\}|_\w|([A-Za-z])")
_NAME = re.compile(r"\( *[a-z](?: *, *[a-z])+ *\) *(?:=|\\in) *(?=\(|\\\{)|^[A-Za-z]\(\w\) *\\in(?![a-z]) *")
_TRANSPOSED = re.compile(r"([(\[][^()]*,[^()]*[)\]])\^\{? ?(?:T|\\top) ?\}?")
_SYSTEM = re.compile(r"(?:\\\{ *\\begin\{array\} *\{\w+\}|\\begin\{cases\})([^&]*?)\\end\{\w+\}(?: *\\right\.?)?")
_ARGUMENT = re.compile(r"[fghP]\(([a-z])\) *=")


def in_one_form(wanted: str, found: str) -> tuple[str, str]:
    wanted, found = _standard(wanted), _standard(found)
    if (r"\begin" in wanted) != (r"\begin" in found):
        wanted, found = _MATRIX.sub(_as_tuple, wanted), _MATRIX.sub(_as_tuple, found)
    if (theirs := _ARGUMENT.match(found)) and (ours := _ARGUMENT.match(wanted)) and ours[1] not in _letters(found):
        found = _renamed(found, {theirs[1]: ours[1]})  # f(n) = n^2 is f(x) = x^2
    names = _safe_names(wanted, found)
    return _renamed(wanted, names), _renamed(found, names)


def are_set_and_tuple(*values: str) -> bool:
    """Math-Verify takes \\{1, 2\\} for (1, 2)."""
    shapes = {re.sub(r"[^()<>|{}]*,[^()<>|{}]*", ",", _SIZES.sub("", value)) for value in values}
    return shapes == {r"\{,}", "(,)"}


def _standard(latex: str) -> str:
    latex = _TRANSPOSED.sub(r"\1", _NAME.sub("", _SIZES.sub("", latex)))
    latex = _SYSTEM.sub(lambda system: re.sub(r",? *\\\\", ", ", system[1]), latex)
    if condition := _SET_BUILDER.fullmatch(latex):
        latex = condition[1]
    return _with_signs_listed(_with_solutions_as_tuples(_ascending(latex)))


def _with_solutions_as_tuples(latex: str) -> str:
    """p = 5, q = 2, p = 7, q = 2 as (5, 2), (7, 2)."""
    items = [item.partition("=") for item in _items(latex)]
    names = [name.strip() for name, _, value in items if value]
    width = len(set(names))
    if not 1 < width < len(items) or names != names[:width] * (len(items) // width) or len(names) < len(items):
        return latex
    rows = (items[start : start + width] for start in range(0, len(items), width))
    return ", ".join(f"({', '.join(value for _, _, value in row)})" for row in rows)


def _ascending(latex: str) -> str:
    """a > b > c as c < b < a."""
    parts = _GREATER.split(latex)
    if len(parts) < 5 or re.search(r"[<,=]|\\le", latex):
        return latex
    return " ".join(_GREATER.sub(lambda sign: "<" if sign[0] == ">" else r"\le", part) for part in reversed(parts))


def _with_signs_listed(latex: str) -> str:
    if not 0 < len(_SIGN.findall(latex)) <= 4 * _MOST_SIGNS:
        return latex
    items = _items(match[1] if (match := _SET.fullmatch(latex)) else latex)
    return ", ".join(value for item in items for value in _each_sign(item))


def _each_sign(latex: str) -> list[str]:
    """Signs are independent of each other, unless one is ∓."""
    signs = _SIGN.findall(latex)
    if "mp" in signs:
        choices = [tuple("+" if sign == upper else "-" for sign in signs) for upper in ("pm", "mp")]
    elif len(signs) <= _MOST_SIGNS:
        choices = list(product("+-", repeat=len(signs)))
    else:
        return [latex]
    pieces = _SIGN.split(latex)[::2]
    return ["".join(map("".join, zip(pieces, (*choice, ""), strict=True))) for choice in choices]


def _items(latex: str) -> list[str]:
    """Split at the commas outside brackets."""
    items, depth = [""], 0
    for token in re.findall(rf"{GAP}|.", latex):
        if token in "([{":
            depth += 1
        if token in ")]}":
            depth -= 1
        if token == "," and not depth:
            items.append("")
        else:
            items[-1] += token
    return items


def _as_tuple(matrix: re.Match[str]) -> str:
    rows = [row.replace("&", ", ") for row in matrix[1].split(r"\\")]
    is_vector = len(rows) == 1 or "&" not in matrix[1]
    return f"({', '.join(rows)})" if is_vector else f"[[{'], ['.join(rows)}]]"


def _safe_names(*values: str) -> dict[str, str]:
    """Math-Verify reads R as r, cannot read E_1 or I_0, and knows the imaginary unit only as I."""
    letters = [_letters(value) for value in values]
    clashing = {letter.upper() for used in letters for letter in used if letter.swapcase() in used}
    clashing |= set(re.findall("([EI])_", " ".join(values)))
    spare = sorted(set(string.ascii_lowercase) - set("deifg") - {one.lower() for used in letters for one in used})
    names = dict(zip(sorted(clashing), spare, strict=False))
    return names if any("i_" in value or "_{i" in value for value in values) else names | {"i": " I "}


def _letters(latex: str) -> set[str]:
    return set(_LETTER.findall(latex)) - {""}


def _renamed(latex: str, names: dict[str, str]) -> str:
    return _LETTER.sub(lambda match: names.get(match[1], match[0]), latex)
