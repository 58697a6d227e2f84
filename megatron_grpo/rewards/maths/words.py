"""Tell an answer's values from the words around them."""

import re
import string

from megatron_grpo.rewards.maths.notation import GAP, in_latex, separate_numbers, without_markup

LONGEST = 1000  # characters; more is no single value
DENIED = "¬"  # in a value that its words take back

_TEXT = re.compile(r"\\(?:text(?:rm|it|bf|normal|sf|tt)?|mathrm|mbox)\s*\{((?:[^{}]|(?<=\^)\{-?\d\})*)\}")
_LETTERS = re.compile(
    r"(?<![\w\\{}^+*=])(?<![-+*/=] )"  # not right after a number, a brace or an operator
    r"(?:[ap]\.m\b|[^\W\d_]{2,}+(?:['’-][^\W\d_]{2,}|['’][st])*"
    r"(?![\w({]|\^(?!\{?-?[123]\}?(?:$|/[a-z]{2}))|[+*]\w)"  # nor before one, apart from the power of a unit
    r"|[aAI](?= (?!is|are|and|or)[a-z]{2}))"
)
_SHORT_WORDS = re.compile(r"a|i|a[mnst]|b[ey]|[dgnst]o|[hw]e|i[fnst]|mrs?|o[fnr]|u[ps]|vs|[ap]\.m")
_SHORT_UNITS = re.compile("[cdkm]m|kg|ft|in|hrs?|lbs?|ml|mph|oz|pm|sq")
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7}
_SCALES |= {"billion": 10**9, "bn": 10**9, "trillion": 10**12, "quadrillion": 10**15, "万": 10**4, "亿": 10**8}
_SCALES |= {"mil": 10**6, "mn": 10**6}
_SCALE = re.compile(rf"(?i)(?<=[\d}}])(?:{GAP}|-)*(\\(?:text\w*|mathrm|mbox)\{{)? *({'|'.join(_SCALES)})s?(?![a-z])")
_JOINERS = {"or", "maybe", "perhaps", "possibly", "could", "might", "else", "divided", "multiplied", "power"}
_MEANINGS = {"negative": "-", "minus": "-", "percent": r"\%", "inf": r"\infty ", "infinity": r"\infty "}
_DENIAL = re.compile(
    r"(?i)(?:\b(?:not|never|neither|except|than|twice|divisible by|(?:multiples?|powers?|root|half) of)|n't)[ }]*"
    r"(?=-?\d)|(?<=\d)(?=(?:[ ~]|\\text\{)+(?:and a half\b"
    r"|(?:or (?:more|less|fewer)|squared|cubed|factorial|halves|thirds|\w*(?:ur|if|ix|gh|en|ed|and|ion)ths)\W*$))"
)
_CONDITION = r"(?:for (?:all|any|every|some)|where|when|if|(?:attained )?(?:at|for)(?=[ }]+\w ?(?:[=<>]|\\[gli])))\b"
_ASIDE = re.compile(  # an answer in several cases has none
    rf"(?:,? ?\\text\{{[^{{}}\d]*?\b|,? )(?:because|since|{_CONDITION}(?!.*\b(?:{_CONDITION}|otherwise|else|or\b))).*"
    r"|, (?:which is|i\.e\.)\W(?!.*=).*| \((?!or\b)(?:[A-Za-z]{2,} |i\.e\.|\\approx|=).*\)$| *\\approx.*"
)
# Words are put between NULs. With them goes what only a unit has, as in km/h and cm^2.
_WORD = r"\0[^\0]*\0"
_AFTER_WORD = rf"{_WORD}|\^\{{?-?\d\}}?|{GAP}|/[gsh]\b|[.,:!?]|(?:/|\\cdot *)(?=\0)|\)(?=$| )"
_WORDS = re.compile(rf"((?:{GAP}|[,(/-])*+{_WORD}(?:{_AFTER_WORD})*)")
# What a result's = follows: arithmetic, in which any letters are units or an x for times, or else nothing.
_SUM = re.compile(r"(?:(?=.*(?:[-+*/x]|\\[tdc]))(?:[a-z]{2,}|(?<=[\d)] )[a-z]|(?:^|\))x(?= ?[\d.])|[^a-z])*+)?")


def has_words(text: str) -> bool:
    """Whether the text has words outside \\text{}."""
    return any(map(_is_word, _LETTERS.finditer(in_latex(_TEXT.sub(" ", text[:LONGEST])))))


def as_text(text: str) -> str:
    """The form in which answers are compared as text. Only a space between digits means something."""
    text = re.sub(r"([_^])\{(\w)\}(?!\d)", r"\1\2", _TEXT.sub(r"\1", without_markup(text)))
    return re.sub(rf"(?<!\d){GAP}++|{GAP}++(?!\d)", "", text).removesuffix(".")


def claims(gold: str) -> set[str]:
    """The words that an answer must give too, as in \\text{June } 20 or n \\text{ is even}."""
    gold = without_markup(gold).lower()
    phrases = [match[1] for match in _TEXT.finditer(gold) if not match.start() or re.match(" *is ", match[1])]
    if re.match(rf"(?:{_TEXT.pattern}) *[=:]", gold):  # a label
        return set()
    stated = [re.split(r"\d", phrase)[0] for phrase in phrases if not re.search(r"(?::|\bis|\bare) *(?:$|\d)", phrase)]
    return set(re.findall("[a-z]{3,}", " ".join(stated))) - {"the", "all", "about", "approximately", "only", "option"}


def values_of(answer: str) -> list[str]:
    """The answer's values in LaTeX: first all of them as a list, then the one that it states, if that is clear."""
    latex = in_latex(answer)
    first = re.search(r"[\d=]|\\(?!text|math|mbox|approx)[a-z]", latex)
    aside = _ASIDE.search(latex, first.end()) if first else None
    if aside and not re.search(_CONDITION, latex[: aside.start()]) and not re.search(r"[-+*/] ?[\d.]+ ?=", aside[0]):
        latex = latex[: aside.start()]
    runs = _runs(latex)
    results = [place for place, (_, value) in enumerate(runs) if "=" in value and has_words(answer)]
    predicates = [place for place, (words, _) in enumerate(runs) if re.search(r"\b(?:is|are|be|equals)\W*$", words)]
    if len(predicates) == 1 and predicates[0] >= max(results, default=0):  # "The least value of f(x) is 4"
        runs, results = runs[predicates[0] :], [0] if predicates[0] in results else []
    whole = ", ".join(value.removeprefix("=") for _, value in runs)
    is_one_more_root = results and re.search(r"\b(?:or|and)\0\D", "\0".join(runs[results[-1]]))  # x = 2 or x = 3
    if is_result := results and not is_one_more_root:  # what comes before it is working
        left, _, result = runs[results[-1]][1].rpartition("=")
        runs = [("", result if _SUM.fullmatch(left) else f"{left}={result}"), *runs[results[-1] + 1 :]]
    gaps = [words.replace(",", " ").split() for words, _ in runs[1:]]
    is_list = any(len(gap) < (4 if {"and", "out"} & set(gap) else 2) for gap in gaps)  # or 2 hours 30 minutes
    if (is_list and not is_result) or any(_JOINERS.intersection(gap) for gap in gaps):
        return [whole]
    stated = [run for run in runs if not re.search(r"(?i)\b(?:in|on|after|over|for|during|per|the)$", run[0])] or runs
    clauses = [value for place, (words, value) in enumerate(stated) if not place or re.search(r",|\bso\b", words)]
    return [whole, *clauses[-1:]]


def _runs(latex: str) -> list[tuple[str, str]]:
    """Each stretch of maths, after the words that lead to it."""
    latex = _SCALE.sub(lambda match: rf" \times {_SCALES[match[2].lower()]} {match[1] or ''}", latex)
    pieces = _TEXT.split(_DENIAL.sub(lambda match: f"{match[0]} {DENIED}", latex))
    for place, piece in enumerate(pieces):
        is_letter = re.fullmatch(r" ?\(?[A-Za-z]\)? ?", piece) and not re.search(r"\d", "".join(pieces[:place]))
        if place % 2 and re.search("[A-Za-z]", piece) and not re.search(r"(?<![\^{-])\d|%", piece) and not is_letter:
            pieces[place] = "".join(map(_as_word, piece.split()))
        else:
            pieces[place] = _LETTERS.sub(lambda match: _as_word(match[0]) if _is_word(match) else match[0], piece)
    parts = ["", *_WORDS.split("".join(pieces))]
    words = [" ".join(part.replace("\0", " ").split()) for part in parts[::2]]
    values = [re.sub(rf"^(?:{GAP}|\\approx|:)+|(?:{GAP}|[,.\"]|(?<!\d)!)+$", "", part) for part in parts[1::2]]
    return [(before, separate_numbers(value)) for before, value in zip(words, values, strict=True) if value]


def _is_word(letters: re.Match[str]) -> bool:
    """Whether the letters are a word, and not a product such as xyz, qEd or at^2, or the points of an angle."""
    word, is_in_formula = letters[0].lower(), letters.string.startswith(("^", ")", "}"), letters.end())
    if _SHORT_UNITS.fullmatch(word) or not word.isascii() or (_SHORT_WORDS.fullmatch(word) and not is_in_formula):
        return True
    is_spelled = len(word) > 4 or (len(word) > 2 and letters[0][1:].islower())
    return is_spelled and word not in string.ascii_lowercase and bool(re.search("[aeiou]|[^w-z]y", word))


def _as_word(word: str) -> str:
    return _MEANINGS.get(word.lower(), f"\0{word}\0")
