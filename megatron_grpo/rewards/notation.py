"""Spell an answer, as people and models write it, in the LaTeX that Math-Verify reads rightly."""

import re
import unicodedata
from collections.abc import Callable, Sequence

_Rules = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]

GAP = r"(?:[ ~]|\\[,;: ]|\\q?quad)"
TEXT = re.compile(r"\\(?:text(?:rm|it|bf|normal|sf|tt)?|mathrm|mbox)\s*\{((?:[^{}]|(?<=\^)\{-?\d\})*)\}")

_COMMANDS = {"√": "sqrt", "∛": "sqrt[3]", "π": "pi", "θ": "theta", "α": "alpha", "β": "beta", "∞": "infty"}
_COMMANDS |= {"×": "times", "·": "cdot", "⋅": "cdot", "÷": "div", "±": "pm", "≤": "le", "≥": "ge", "≠": "ne"}
_COMMANDS |= {"≈": "approx", "∪": "cup", "∈": "in", "∅": "emptyset", "⟨": "langle", "⟩": "rangle"}
_COMMANDS |= {"∓": "mp", "⌊": "lfloor", "⌋": "rfloor", "⌈": "lceil", "⌉": "rceil"}
_SYMBOLS = str.maketrans(
    {symbol: rf"\{name} " for symbol, name in _COMMANDS.items()}
    | {"−": "-", "–": "-", "⁄": "/", "°": r"^\circ ", "，": ", ", "；": "; ", "（": "(", "）": ")", "′": "'"}
    | dict.fromkeys("€£¥₹¢。`✅✓✔∎□\0", "")
)
_MARKUP: _Rules = [
    (r"(?<=[\w)])\*\*(?=[-(]?\w)", "^"),  # 2**n is a power, and not bold
    (r"\\!\s*|\*\*|\\?\$|(?<!\\)\\[()\[\]]|(?<=\\\\)\[[\d.]+[a-z]{2}\]|<\|\w+\|>", ""),
    (r"\\(?:displaystyle|[bB]igg?[lr]?(?![a-z])|[lL]arge|(?:black)?square$|(?:text)?color\{\w+\})", ""),
    (r"^[*_ ]+|(?<![*_ .;])[*_ .;]+$", ""),
    (r"^(?:\\(?:textbf|mathbf|boldsymbol|underline))?\{([^{},]*)\}$", r"\1"),
    (r"\{:\}", ":"),
    (r"[₀-₉]+", lambda match: "_{" + _decomposed(match[0]) + "}"),
    (r"\\[dt](frac|binom)", r"\\\1"),
    (r"^\((\d+)\)(?=_)", r"\1"),  # (101)_2
    (r"\^\{? ?\\prime ?\}?", "'"),
    (r"_\{ ?\\(?:(max|min) ?|(?:text|mathrm) ?\{ ?(\w+) ?\})\}", r"_{\1\2}"),
    (r"\\AA\b|\\mathring\{A\}", "Å"),
    (r"\\pmod (\w+)", r"\\pmod{\1}"),
    (r"\\varnothing", r"\\emptyset"),
    (r"\\mid\b", "|"),
    (r"\^\{?\\(?:text|mathrm)\{ ?(?:st|nd|rd|th)\}\}?|\\mu *(?=\\text|\\mathrm)", ""),  # an ordinal's ending; micro
    (r"\\(?:mathrm|text)\{([ei])\}|\\(?:mathbf|mathit)(\{[^{}]*\})", r"\1\2"),
]
_PLAIN_TEXT: _Rules = [
    (r"\b(?:np|math)\.(?=[a-z])", ""),
    (r"[⁺⁻]?[⁰¹²³⁴-⁹ⁿ]+", lambda match: "^{" + _decomposed(match[0]) + "}"),
    (r"([①-⑨])", lambda match: _decomposed(match[0]) + ", "),
    (r"\\left[(\[] *\\begin\{array\} *\{[lcr ]*\}", r"\\begin{pmatrix}"),
    (r"\\end\{array\} *\\right[)\]]", r"\\end{pmatrix}"),
    (r"(?<!\\);", ", "),
    (r"(?<!\\)%", r"\\%"),
    (r"(?<=\d)\.(?=[/*)])", ""),
    (r"\\langle(.*?,.*?)\\rangle", r"(\1)"),
    (r"(?<![\\A-Za-z])(floor|ceil)\(((?:[^()]|\([^()]*\))*)\)", r"\\l\1 \2 \\r\1 "),
    (r"\\(max|min)(?= +[a-z]{2})", r"\1imum"),
    (r"[¼-¾⅐-⅞]", lambda match: r"\frac{" + _decomposed(match[0]).replace("/", "}{") + "}"),
    (r"(?<![\\A-Za-z])(sqrt|pi|theta|omega|lambda|(?:arc)?(?:sin|cos|tan)h?|cot|csc|log|ln|exp)(?![A-Za-z])", r"\\\1"),
    (r"(?<=\d)[eE]([-+]?\d+)(?=\s*(?:$|[,)\]]|\\text|[A-Z]|[a-z]{2}))", r"\\times 10^{\1}"),  # 2e-8
    (r"(?<=\d) ?x ?(?=10\^)", r"\\times "),
    *[(r"(\\sqrt(?:\[\d\])?|\^)\s*\(((?:[^()]|\([^()]*\))*)\)", r"\1{\2}")] * 2,  # sqrt(2 + sqrt(3))
    (r"(\\sqrt(?:\[\d\])?|\^) *(-\d+|\d{2,}|(?<=\] )\d)", r"\1{\2}"),  # 2^60, which LaTeX would end at the 6
    (r"(?<=[)\]]) ?U ?(?=[(\[])", r"\\cup "),
    (r"(?<!\d)(\d*)\.(\d*)\\(?:overline|bar)\{(\d+)\}", lambda match: _repeating_decimal(*match.groups())),
    (r"^\d+(?: ?: ?\d+){2,}$", lambda match: f"({match[0].replace(':', ', ')})"),  # as quotients, 1:2:3 is 1:3:2
    ("<=", r"\\le "),
    (">=", r"\\ge "),
]

_ALONE = r"(?<![\w^.])"  # not a subscript, a power or decimals
_CLOSED = r"(?:\\right)?\)"
_VALUE = r"(?:\d|\\frac)"
_FACTOR = rf"\(|(?:\\left)?(?:[(\[]|\\?\{{)\s*{_VALUE}|\\binom"
_NEIGHBOURS: _Rules = [
    (rf"{_ALONE}\d{{1,3}}(?:{GAP}+\d{{3}})+(?![\d/])", lambda match: re.sub(r"\D", "", match[0])),  # 10\,000
    (rf"{_ALONE}(\d+){GAP}+(\d+)/(\d+)", r"\1\\frac{\2}{\3}"),  # 1 1/2
    (rf"{_ALONE}(\d+){GAP}+(?=\d)", r"\1, "),  # 17 5
    (rf"{_ALONE}(\d+(?:{_CLOSED})?){GAP}*(?={_FACTOR})", r"\1 \\cdot "),  # 2(3)
    (rf"(\(-?\d+{_CLOSED})(?={_VALUE})", r"\1 \\cdot "),  # (17)5
]
_BARE_ARGUMENTS = re.compile(r"(?:frac|binom|sqrt)\s*\d")


def without_markup(text: str) -> str:
    """On one line, with no delimiters, styles or final period, and one spelling of each symbol."""
    return rewrite(" ".join(text.translate(_SYMBOLS).split()), _MARKUP)


def in_latex(text: str) -> str:
    return rewrite(without_markup(text), _PLAIN_TEXT)


def separate_numbers(latex: str) -> str:
    """Math-Verify takes any two side by side for a mixed fraction, and adds them: 2(3) would be 5."""
    return latex if _BARE_ARGUMENTS.search(latex) else rewrite(latex, _NEIGHBOURS)


def rewrite(text: str, rules: _Rules) -> str:
    for pattern, spelling in rules:
        text = re.sub(pattern, spelling, text)
    return text


def _decomposed(text: str) -> str:
    return unicodedata.normalize("NFKC", text).translate(_SYMBOLS)


def _repeating_decimal(integer_part: str, fixed: str, period: str) -> str:
    numerator = int(integer_part + fixed + period) - int(integer_part + fixed or 0)
    return rf"\frac{{{numerator}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"
