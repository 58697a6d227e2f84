"""Find the part of a solution that is its final answer."""

import re
from itertools import pairwise
from typing import NamedTuple

from megatron_grpo.rewards.maths.words import as_text, has_words
from megatron_grpo.rewards.text import tagged_answer

_MOST_MARKS = 50  # of each kind, from the end
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?:\s*\{(?!\s*\})| +(?![a-z]{2})([^\s${]+))")
_HASHES = re.compile(r"(?<!#)#{4,}+\s*+([^\n#][^\n]*)")
_LABEL = re.compile(
    r"(?im)(?:\banswers?(?: is| are)?|答案)[*_ }]{0,4}[:：](?: *\}| the final answer is(?!:))?"
    r"|^[#*_ ]{0,9}(?:final )?answers?[*_ ]{0,4}$"
)
_CLOSING_SENTENCE = re.compile(r"(?i)\banswers? (?:is|are)\b(?=.{1,300}\Z)")
_MENTION = re.compile(r"(?i)\b(?:check|verif|confirm|test)[^.\n]{0,30}$")  # "To check the answer: …"
_NEXT_LINE = re.compile(  # or the list or the display that begins there
    r"(?s)[\s*_]*+(?:(?<=\n)[->] )?((?<=\n- )[^\n]*(?:\n- [^\n]*)*|\$\$.+?\$\$|\\\[.+?\\\]|\\\(\s.+?\\\)[^\n]*"
    r"|(?:\$|\\\()?\\begin\{.+?\\end\{\w+\}[^\n]*|[^\n]*)"
)
_SENTENCE_END = re.compile(r"(?<![ap]\.m)(?<!\b[MD]r)(?<!\bMs)(?<!\bMrs)\. +(?=[A-Z][a-z ])")
_CHOICE = re.compile(r"\(?([A-E])\)?|\(([A-E])\)([^-+*/^,].*|-.+)")
# What may stand between two boxes.
_LAYOUT = re.compile(r"\\(?:q?quad|text)|\\\W|(?<![A-Za-z])\w(?:_\{?\w\}?)?\s*=|[\s${}*,;./]|(?<=\n)-|\band\b")
_ALTERNATIVE = re.compile(r"(?s)(?:\bor\b|或)(?! *(?:rather|actually|equivalently|approx|about|in|as)).{0,25}$")
_LISTING = re.compile(r"(?is)(?!.*\b(?:rather|actually|wait|not?|wrong|instead|but)\b).*(?:[,;\n]|\b(?:and|or)\b)")


class _Box(NamedTuple):
    start: int
    end: int
    content: str


def final_answers(text: str, is_gold: bool = False) -> list[str]:
    """The ways to read one answer: in multiple choice a letter and a value, or the last box and a list of boxes."""
    text = text.strip()
    if (tagged := tagged_answer(text)) and not _BOX.search(text.rpartition("</answer>")[2]):
        text = tagged
    if marks := _marks(text):
        *earlier, answers = (marks[start] for start in sorted(marks)[-2:])
    elif _NEXT_LINE.fullmatch(text) and (is_gold or not _SENTENCE_END.search(text)):
        earlier, answers = [], [text]
    else:  # the last sentence with any maths
        sentences = _SENTENCE_END.sub("\n", text[-2000:]).splitlines()
        earlier, answers = [], [text, *(each for each in sentences if re.search(r"\d|\\[a-z]|\$.+\$", each))][-1:]
    choices = [_CHOICE.fullmatch(as_text(each[0][:300])) for each in (*earlier, answers)]
    if choice := choices[-1]:
        answers = [choice[1] or choice[2], *([re.sub(r"\([A-E]\)", "", answers[0], count=1)] if choice[3] else [])]
    if earlier and sum(bool(each and each[1]) for each in choices) == 1:  # the letter in one mark, the value in another
        answers += earlier[0][:1]
    return list(filter(None, answers[:1] if is_gold and marks and not any(choices) else answers))


def _marks(text: str) -> dict[int, list[str]]:
    """What each box, `####` and `Answer:` holds, under the place where it starts."""
    boxes = _boxes(text)
    marks = {boxes[-1].start: _boxed_answers(text, boxes)} if boxes else {}
    for match in list(_HASHES.finditer(text))[-_MOST_MARKS:]:
        is_heading = match.end() < len(text) or _LABEL.search(match[1]) or (marks and not re.search(r"\d", match[1]))
        if not (is_heading and has_words(match[1])):
            marks[match.start()] = [match[1]]
    labels = list(_LABEL.finditer(text)) or ([] if marks else list(_CLOSING_SENTENCE.finditer(text)))
    labels = [label for label in labels[-_MOST_MARKS:] if not _MENTION.search(text[: label.start()][-40:])]
    is_boxed = labels and boxes and boxes[-1].start < labels[-1].start() < boxes[-1].end
    if labels and not is_boxed and (line := _answer_line(text[labels[-1].end() :], follows_mark=bool(marks))):
        marks[labels[-1].start()] = [line]
    return marks


def _answer_line(rest: str, follows_mark: bool) -> str | None:
    """None where the label opens the working, or where words only retell an earlier mark."""
    match = _NEXT_LINE.match(rest)
    assert match
    line = _SENTENCE_END.split(match[1], maxsplit=1)[0].replace("\n- ", ", ").strip()
    is_sentence = has_words(line) and not re.match(r"\W*\d[^=]*$", line)
    is_working = (is_sentence or re.match(r"\W*\d.*=", line)) and re.search(r"\d", rest[match.start(1) + len(line) :])
    return None if _BOX.search(line) or (is_sentence and follows_mark) or is_working else line


def _boxes(text: str) -> list[_Box]:
    boxes: list[_Box] = []
    for match in list(_BOX.finditer(text))[-_MOST_MARKS:]:
        if boxes and match.start() < boxes[-1].end:
            boxes.pop()  # a box inside a box
        boxes.append(_Box(*match.span(), match[1]) if match[1] else _braced(text, match))
    return boxes


def _braced(text: str, opening: re.Match[str]) -> _Box:
    depth = 1
    for match in re.compile(r"\\.|[{}]").finditer(text, opening.end()):
        if not (depth := depth + {"{": 1, "}": -1}.get(match[0], 0)):
            return _Box(opening.start(), match.end(), text[opening.end() : match.start()].strip())
    return _Box(opening.start(), len(text), "")  # cut off: "\boxed{7" may have been going to be 72


def _boxed_answers(text: str, boxes: list[_Box]) -> list[str]:
    """Boxes side by side are one list, so that naming several candidates earns nothing. A sentence may list more."""
    side_by_side = listed = 1
    for later, earlier in pairwise(reversed(boxes)):
        if len(gap := text[earlier.end : later.start]) > 70 or not (later.content and earlier.content):
            break
        are_steps = len({box.content.partition("=")[0].strip() for box in (earlier, later) if "=" in box.content}) > 1
        if side_by_side == listed and (_ALTERNATIVE.search(gap) or not (_LAYOUT.sub("", gap) or are_steps)):
            side_by_side += 1
        elif not _LISTING.match(gap):
            break
        listed += 1
    letters = [box.content for box in boxes[-2:] if re.fullmatch(r"\(?[A-E]\)?", as_text(box.content))]
    if side_by_side == 2 and len(letters) == 1:
        return [
            f"({as_text(letters[0]).strip('()')}) {box.content}" for box in boxes[-2:] if box.content not in letters
        ]
    return [", ".join(dict.fromkeys(box.content for box in boxes[-count:])) for count in sorted({side_by_side, listed})]
