"""Spell an answer, as people and models write it, in the LaTeX that Math-Verify reads rightly."""

import re
import unicodedata
from collections.abc import Callable, Sequence

Rules = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]

GAP = r"(?:[ ~]|\\[,;: ]|\\q?quad)"

_NAMES = "sqrt sqrt[3] pi theta alpha beta infty times cdot cdot div pm mp le ge ne approx cup in emptyset"
_NAMES += " langle rangle lfloor rfloor lceil rceil"
_SYMBOLS = str.maketrans(
    {symbol: rf"\{name} " for symbol, name in zip("√∛πθαβ∞×·⋅÷±∓≤≥≠≈∪∈∅⟨⟩⌊⌋⌈⌉", _NAMES.split(), strict=True)}
    | {"−": "-", "–": "-", "⁄": "/", "°": r"^\circ ", "，": ", ", "；": "; ", "（": "(", "）": ")", "′": "'"}
    | dict.fromkeys("€£¥₹¢。`✅✓✔∎□\0", "")
)
_MARKUP: Rules = [
    (r"(?<=[\w)])\*\*(?=[-(]?\w)", "^"),  # 2**n is a power, and not bold
    (r"\\!\s*|\*\*|\\?\$|(?<!\\)\\[()\[\]]|(?<=\\\\)\[[\d.]+[a-z]{2}\]|<\|\w+\|>|<<[^<>]*=[^<>]*>>", ""),
    (r"\\(?:displaystyle|(?:left|right|[bB]igg?[lr]?)(?![a-z])\.?|(?:black)?square$|(?:text)?color\{\w+\})", ""),
    (r"^[*_ ]+|(?<![*_ .;])[*_ .;]+$|\^\{?\\(?:text|mathrm)\{ ?(?:st|nd|rd|th)\}\}?|\\mu *(?=\\text|\\mathrm)", ""),
    (r"^(?:\\(?:textbf|mathbf|boldsymbol|underline))?\{([^{},]*)\}$", r"\1"),
    (r"\{([:,])\}", r"\1"),
    (r"[₀-₉]+", lambda match: "_{" + _decomposed(match[0]) + "}"),
    (r"\\[dt](frac|binom)", r"\\\1"),
    (
        r"\\(?:mathrm|text)\{([ei])\}|\\(?:mathbf|mathit)(\{[^{}]*\})|^\((\d+)\)(?=_)|\\(max|min)(?= +[a-z]{2})",
        r"\1\2\3\4",
    ),
    (r"_\{ ?\\(?:(max|min) ?|(?:text|mathrm) ?\{ ?(\w+) ?\})\}", r"_{\1\2}"),
    (r"\\varnothing", r"\\emptyset"),
]
_PLAIN_TEXT: Rules = [
    (r"\b(?:np|math)\.(?=[a-z])|(?<=\d)\.(?=[/*)])", ""),
    (r"[⁺⁻]?[⁰¹²³⁴-⁹ⁿ]+", lambda match: "^{" + _decomposed(match[0]) + "}"),
    (r"[¼-¾⅐-⅞]", lambda match: r"\frac{" + _decomposed(match[0]).replace("/", "}{") + "}"),
    (r"[(\[] *\\begin\{array\} *\{[lcr ]*\}(.*?)\\end\{array\} *[)\]]", r"\\begin{pmatrix}\1\\end{pmatrix}"),
    (r"(?<!\\);", ", "),
    (r"(?<!\\)%", r"\\%"),
    (r"([<>])=", lambda match: r"\le " if match[1] == "<" else r"\ge "),
    (r" != ", r" \\ne "),
    (r"\\langle(.*?,.*?)\\rangle", r"(\1)"),
    (r"(?<![\\A-Za-z])(floor|ceil)\(((?:[^()]|\([^()]*\))*)\)", r"\\l\1 \2 \\r\1 "),
    (r"(?<![\\A-Za-z])(sqrt|pi|theta|omega|lambda|(?:arc)?(?:sin|cos|tan)h?|cot|csc|log|ln|exp)(?![A-Za-z])", r"\\\1"),
    (r"(?<=\d)[eE]([-+]?\d+)(?=\s*(?:$|[,)\]]|\\text|[A-Z]|[a-z]{2}))", r"\\times 10^{\1}"),  # 2e-8
    (r"(?<=\d) ?x ?(?=\d)", r"\\times "),
    *[(r"(\\sqrt(?:\[\d\])?|\^)\s*\(((?:[^()]|\([^()]*\))*)\)", r"\1{\2}")] * 2,  # sqrt(2 + sqrt(3))
    (r"(\\sqrt(?:\[\d\])?|\^) *(-\d+|\d{2,}|(?<=\] )\d)", r"\1{\2}"),  # 2^60, which LaTeX would end at the 6
    (r"(?<=[)\]]) ?U ?(?=[(\[])", r"\\cup "),
    (r"(?<!\d)(\d*)\.(\d*)\\(?:overline|bar)\{(\d+)\}", lambda match: _repeating_decimal(*match.groups())),
]
_ALONE = r"(?<![\w^.])"  # not a subscript, a power or decimals
_NEIGHBOURS: Rules = [
    (rf"{_ALONE}\d{{1,3}}(?:{GAP}+\d{{3}})+(?![\d/])", lambda match: re.sub(r"\D", "", match[0])),  # 10\,000
    (rf"{_ALONE}(\d+){GAP}+(\d+)/(\d+)", r"\1\\frac{\2}{\3}"),  # 1 1/2
    (rf"{_ALONE}(\d+){GAP}+(?=\d)", r"\1, "),  # 17 5
    (rf"{_ALONE}(\d+\)?){GAP}*(?=\(|(?:\[|\\?\{{)\s*(?:\d|\\frac)|\\binom)", r"\1 \\cdot "),  # 2(3)
    (r"(\(-?\d+\))(?=\d|\\frac)", r"\1 \\cdot "),  # (17)5
]


def without_markup(text: str) -> str:
    """The text on one line, with no delimiters, styles or final period, and one spelling of each symbol."""
    return rewrite(" ".join(text.translate(_SYMBOLS).split()), _MARKUP)


def in_latex(text: str) -> str:
    return rewrite(without_markup(text), _PLAIN_TEXT)


def separate_numbers(latex: str) -> str:
    """Math-Verify takes any two side by side for a mixed fraction, and adds them: 2(3) would be 5."""
    return latex if re.search(r"(?:frac|binom|sqrt)\s*\d", latex) else rewrite(latex, _NEIGHBOURS)


def rewrite(text: str, rules: Rules) -> str:
    for pattern, spelling in rules:
        text = re.sub(pattern, spelling, text)
    return text


def _decomposed(text: str) -> str:
    return unicodedata.normalize("NFKC", text).translate(_SYMBOLS)


def _repeating_decimal(integer_part: str, fixed: str, period: str) -> str:
    numerator = int(integer_part + fixed + period) - int(integer_part + fixed or 0)
    return rf"\frac{{{numerator}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"
