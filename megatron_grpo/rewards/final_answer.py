"""Find the part of a solution that is its final answer."""

import re
from dataclasses import dataclass, replace
from itertools import pairwise

from megatron_grpo.rewards.meaning import main_clause
from megatron_grpo.rewards.notation import TEXT
from megatron_grpo.rewards.text import tagged_answer
from megatron_grpo.rewards.words import as_text, has_words, value_of

_MOST_MARKS = 50  # of each kind, from the end
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?:\s*\{(?!\s*\})| +(?![a-z]{2})([^\s${]+))")
_BRACE = re.compile(r"\\.|[{}]")
_HASHES = re.compile(r"(?<!#)#{4,}+\s*+([^\n#][^\n]*)")
_LABEL = re.compile(
    r"(?:\banswers?(?: is| are)?|答案)[*_ }]{0,4}[:：](?: *\}| the final answer is(?!:))?"
    r"|^[#*_ ]{0,9}(?:final )?answers?[*_ ]{0,4}$",
    re.IGNORECASE | re.MULTILINE,
)
_MENTION = re.compile(r"\b(?:check|verif|confirm|test)[^.\n]{0,30}$", re.IGNORECASE)  # "To check the answer: …"
_CLOSING_SENTENCE = re.compile(r"\banswers? (?:is|are)\b(?=.{1,300}\Z)", re.IGNORECASE)
_NEXT_LINE = re.compile(
    r"[\s*_]*+(?:(?<=\n)[->] )?"
    r"((?<=\n- )[^\n]*(?:\n- [^\n]*)*|\$\$.+?\$\$|\\\[.+?\\\]|\\\(\s.+?\\\)[^\n]*"
    r"|(?:\$|\\\()?\\begin\{.+?\\end\{\w+\}[^\n]*|[^\n]*)",
    re.DOTALL,
)
_CHOICE = re.compile(r"\(?([A-E])\)?|\(([A-E])\).+")

# What may stand between two boxes.
_LAYOUT = re.compile(
    r"\\(?:q?quad|text|displaystyle|newline)|\\\W|(?<![A-Za-z])\w(?:_\{?\w\}?)?\s*=|[\s${}*,;./]|(?<=\n)-"
)
_ALTERNATIVE = re.compile(r"(?:\bor\b|或)(?! *(?:rather|actually|equivalently|approx|about|in|as)).{0,25}$", re.DOTALL)
_LISTING = re.compile(r"[,;\n]|\b(?:and|or)\b")
_CORRECTION = re.compile(r"\b(?:rather|actually|wait|not?|wrong|instead|but)\b", re.IGNORECASE)

_SENTENCE_END = re.compile(r"(?<![ap]\.m)(?<!\b[MD]r)(?<!\bMs)(?<!\bMrs)\. +(?=[A-Z][a-z ])")
_WORD_FIRST = re.compile(r"\s*[^\W\d]{2,}(?:['’]s|[,:])? ")
_CLAUSE = re.compile(r", (?!and |or )[a-z]{2,} .*\d")
_SUM = re.compile(r"(?:[-–+*/x×÷] ?\$?[\d.,]+\b[^=]{0,80}|\d[^=]{0,80}[a-z]{3} )= ?\$?[\d.,]+\b")
_RESULT = re.compile(r" ?\$?([\d.,]*\d) (?:[a-z]+ ){0,5}(?:in|of|for|after|over|per) [^,]*")  # = 90 miles in 30 days
_NO_SINGLE_VALUE = re.compile(
    r"\d.*\b(?:or(?! less| more)|maybe|perhaps|possibly|could be|might be|vs|else)\b[^=]*\d[^=]*$"  # a hedge
    r"|^\W*\d+ (?:to|in|out of) \d+\W*$|^\W*\d+ [a-z]+ \d+ [a-z]+\W*$"  # 1 in 6; 2 hours 30 minutes
)


@dataclass(frozen=True)
class FinalAnswer:
    text: str
    is_prose: bool = False  # the answer has yet to be picked out of `text`
    parts: str | None = None  # all the boxes of a sentence that gives a list one part at a time
    choice: str | None = None  # the letter, in multiple choice


@dataclass(frozen=True)
class _Box:
    start: int
    end: int
    content: str


def final_answer(text: str) -> FinalAnswer:
    """What `<answer>` holds, unless a box follows it; in that, the last box, `####` or `Answer:`."""
    text = text.strip()
    if (tagged := tagged_answer(text)) and not _BOX.search(text.rpartition("</answer>")[2]):
        text = tagged
    if marks := _marks(text):
        return _with_choice([marks[start] for start in sorted(marks)[-2:]])
    is_sentence = has_words(text) and (_SENTENCE_END.search(text) or _WORD_FIRST.match(text))
    if is_sentence or not _NEXT_LINE.fullmatch(text):
        return FinalAnswer(text, is_prose=True)
    return _with_choice([_marked(text)])


def _marks(text: str) -> dict[int, FinalAnswer]:
    """By where each starts."""
    marks = {}
    if boxes := _boxes(text):
        marks[boxes[-1].start] = _boxed_answer(text, boxes)
    for match in list(_HASHES.finditer(text))[-_MOST_MARKS:]:
        is_title = has_words(match[1]) and not re.search(r"\d", match[1]) and marks
        is_heading = has_words(match[1]) and (match.end() < len(text) or _LABEL.search(match[1]))
        if not (is_title or is_heading):
            marks[match.start()] = _marked(match[1])
    labels = list(_LABEL.finditer(text)) or ([] if marks else list(_CLOSING_SENTENCE.finditer(text)))
    labels = [label for label in labels[-_MOST_MARKS:] if not _MENTION.search(text[: label.start()][-40:])]
    is_boxed = labels and boxes and boxes[-1].start < labels[-1].start() < boxes[-1].end
    if labels and not is_boxed and (line := _answer_line(text[labels[-1].end() :], follows_mark=bool(marks))):
        marks[labels[-1].start()] = line
    return marks


def _with_choice(answers: list[FinalAnswer]) -> FinalAnswer:
    """The last answer. In multiple choice, a letter and a value name one answer, in one mark or in two."""
    matches = [_CHOICE.fullmatch(as_text(answer.text[:300])) for answer in answers]
    letters = [match[1] or match[2] for match in matches if match]
    values = [answer for answer, match in zip(answers, matches, strict=True) if not (match and match[1])]
    return replace(values[-1], choice=letters[-1]) if letters and values else answers[-1]


def _marked(text: str) -> FinalAnswer:
    """A mark may hold a whole sentence. One that gives no single value is read as it stands, and so equals none."""
    words = (match[1] if (match := TEXT.fullmatch(text)) else text)[:1000]
    if not has_words(words) or _NO_SINGLE_VALUE.search(words[:300]):
        return FinalAnswer(text)
    if _SUM.search(words):
        result = _RESULT.fullmatch(words.rpartition("=")[2])
        return FinalAnswer(result[1]) if result else FinalAnswer(text, is_prose=True)
    has_clauses = _WORD_FIRST.match(words) and _CLAUSE.search(main_clause(words))
    return FinalAnswer(text, is_prose=bool(has_clauses) or value_of(text) is None)


def _boxes(text: str) -> list[_Box]:
    boxes: list[_Box] = []
    for match in list(_BOX.finditer(text))[-_MOST_MARKS:]:
        box = _Box(match.start(), match.end(), match[1]) if match[1] else _braced(text, match)
        if boxes and box.start < boxes[-1].end:
            boxes.pop()  # a box inside a box
        boxes.append(box)
    return boxes


def _braced(text: str, opening: re.Match[str]) -> _Box:
    depth = 1
    for match in _BRACE.finditer(text, opening.end()):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if depth == 0:
            return _Box(opening.start(), match.end(), text[opening.end() : match.start()].strip())
    return _Box(opening.start(), len(text), "")  # cut off inside the box: "\boxed{7" may have been going to be 72


def _boxed_answer(text: str, boxes: list[_Box]) -> FinalAnswer:
    """Boxes side by side are one list, so that naming several candidates earns nothing."""
    side_by_side = listed = 1
    for later, earlier in pairwise(reversed(boxes)):
        gap = text[earlier.end : later.start]
        if len(gap) > 70 or not (later.content and earlier.content):
            break
        are_steps = len({box.content.partition("=")[0].strip() for box in (earlier, later) if "=" in box.content}) > 1
        is_adjacent = _LAYOUT.sub("", gap) in ("", "and") and not are_steps
        if side_by_side == listed and (is_adjacent or _ALTERNATIVE.search(gap)):
            side_by_side += 1
        elif not _LISTING.search(gap) or _CORRECTION.search(gap):
            break
        listed += 1

    def last(count: int) -> str:
        return ", ".join(dict.fromkeys(box.content for box in boxes[-count:]))

    if side_by_side == 2 and (answer := _with_choice([_marked(box.content) for box in boxes[-2:]])).choice:
        return answer
    return replace(_marked(last(side_by_side)), parts=last(listed) if listed > side_by_side else None)


def _answer_line(rest: str, follows_mark: bool) -> FinalAnswer | None:
    """None where the label opens the working or a longer sentence, or where words only retell an earlier mark."""
    match = _NEXT_LINE.match(rest)
    assert match
    line = _SENTENCE_END.split(match[1], maxsplit=1)[0].replace("\n- ", ", ").strip()
    is_sentence = has_words(line) and not re.match(r"\W*\d[^=]*$", line)
    is_sum = re.match(r"\W*\d.*=", line)
    more_follows = re.search(r"\d", rest[match.start(1) + len(line) :])
    if _BOX.search(line) or (is_sentence and follows_mark) or (more_follows and (is_sentence or is_sum)):
        return None
    answer = _marked(line)  # in other prose, Math-Verify takes the first number after the label
    return answer if line and (not answer.is_prose or _SUM.search(line[:1000])) else None
