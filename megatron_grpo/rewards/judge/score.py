"""Find the judge's own score in a reply that may also repeat what the completion says of itself."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from megatron_grpo.config.sections.rewards import JudgeSettings
from megatron_grpo.rewards.text import without_thinking
from megatron_grpo.usercode.failures import MisuseError

_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)"
_NAME = r"(?:\b|(?<=_))(?:score|rating|grade|verdict)"
_SCALE = r"(?: *(?:/|out of) *\d+)?+"
_JOINER = r"(?:up|to|or|and|through|maybe|perhaps|possibly|plus|minus|times|x|then|no|not|actually|rather)\b"
_OPERATOR = r"(?:[-–—~+−×*/÷=,→>…]+|\.{2,3}|\\times)"
_LABELLED_TERM = r"(?: *\([^()\n]*\)|(?: +[a-z]+){1,2}) *(?:\+|[-−×*](?=[^\n=]{1,100}=))"  # 3 (style) + 2 = 5
_QUOTED = re.compile(r"\"[^\"\n]*\"|“[^”\n]*”|‘[^’\n]*’|`[^`\n]+`|(?<!\w)'[^'\n]*'(?!\w)|^ *>.*", re.MULTILINE)
_THINKING = re.compile(r"\A\s*<(think|thinking)>.*?</\1>", re.DOTALL)
# What may stand before a mark that opens a clause, and before one that settles the score.
_OPENS_CLAUSE = re.compile(r"(?:^|[\n.,;!?{])[\s*#\"'-]*(?:[^\s:]+[ _])?[\s*\"']*$")
_OPENS_SENTENCE = re.compile(r"(?i)(?:^|\n|[.!?] )[\s*#-]*(?:(?:so|my|the|final|overall|total),?[ _*]+)*$")
_MOST_OBJECTS = 200  # braces at which JSON is tried


class _Mark(NamedTuple):
    score: float | None  # None for one that is no single value, such as `4 to 6`
    start: int
    end: int


class ScoreReader:
    def __init__(self, settings: JudgeSettings) -> None:
        self._settings = settings
        self._verdicts = {word.lower(): score for word, score in settings.verdicts.items()}
        value = "|".join(map(re.escape, sorted(self._verdicts, key=len, reverse=True))) or _NUMBER
        self._alone = re.compile(rf"(?i)[\s*\"`]*({value}){_SCALE}[\s*.\"`]*")
        usual = rf"(?i){_NAME}[\s*\"']*[:=][\s*\"'\[]*({value})|\[\[({value})(?=\]\])"
        self._mark = re.compile(settings.pattern or usual)
        second = rf"(?:[ *]*{_OPERATOR}[ (]*|[ *,(]+(?:{_JOINER} *)+|{_LABELLED_TERM} *| +)\**(?:{value})(?![a-z])"
        word = r"| +(?!because|since|as\b)[a-z]" if self._verdicts else ""  # "no errors" is not "no"
        self._goes_on = re.compile(rf"(?i)\w|\.\d|{_SCALE}{second}{word}")

    def read(self, reply: str, completion: str) -> float:
        """Raises MisuseError unless the reply leaves no doubt."""
        text = without_thinking(reply).strip()
        if not self._settings.pattern and (match := self._alone.fullmatch(text)):
            return self._checked(self._score_of(match[1]), reply)
        if not (marks := self._own_marks(text)):
            return self._checked(None, reply)
        last, before = marks[-1], text[: marks[-1].start][-100:]
        is_disputed = any(mark.score != last.score for mark in marks)
        if last.score in {mark.score for mark in self._marks(completion)}:
            # The completion gives itself this score. An end of thinking that it wrote may even hide the judge's.
            others = self._own_marks(_THINKING.sub("", reply)) if without_thinking(completion) != completion else marks
            is_at_an_end = not re.search(r"\w", before) or re.fullmatch(rf"{_SCALE}\W*", text[last.end :])
            stands_apart = _OPENS_CLAUSE.search(before) or _OPENS_SENTENCE.search(before)
            is_own = is_at_an_end and stands_apart and all(mark.score == last.score for mark in marks + others)
        else:
            is_own = not is_disputed or bool(self._settings.pattern or _OPENS_SENTENCE.search(before))
        if last.score is not None and not is_own:
            raise MisuseError(f"cannot tell the judge's own score in its reply, which ends {reply[-100:]!r}")
        return self._checked(last.score, reply)

    def _own_marks(self, text: str) -> list[_Mark]:
        """The marks that stand outside quotes. In a JSON object, only its own fields count."""
        marks = []
        if not self._settings.pattern:
            for start, end, fields in list(_json_objects(text)):
                marks += [_Mark(score, start, end) for score in self._scores_in(fields)]
                text = text[:start] + " " * (end - start) + text[end:]
            if len({mark.score for mark in marks}) > 1:
                return [marks[-1]._replace(score=None)]
        quotes = [match.span() for match in _QUOTED.finditer(text) if match[0] != text]
        marks += [m for m in self._marks(text) if not any(start <= m.start and m.end <= end for start, end in quotes)]
        return sorted(marks, key=lambda mark: mark.start)

    def _marks(self, text: str) -> Iterator[_Mark]:
        for match in self._mark.finditer(text):
            if group := match.lastindex:
                is_whole = not self._goes_on.match(text, match.end(group))
                yield _Mark(self._score_of(match[group]) if is_whole else None, *match.span())

    def _scores_in(self, fields: tuple[tuple[str, Any], ...]) -> list[float | None]:
        """The scores at the outermost level that names one. `score` goes before `style_score`."""
        for name in (rf"(?i)(?:(?:final|overall|total)[ _])?{_NAME}", rf"(?i).*{_NAME}"):
            matches = [self._alone.fullmatch(str(value)) for key, value in fields if re.fullmatch(name, key)]
            if matches:
                return [self._score_of(match[1]) for match in matches if match] or [None]
        return [score for _, value in fields if isinstance(value, tuple) for score in self._scores_in(value)]

    def _score_of(self, found: str) -> float | None:
        if self._verdicts:
            return self._verdicts.get(found.strip().lower())
        return float(found) if re.fullmatch(_NUMBER, found.strip()) else None

    def _checked(self, score: float | None, reply: str) -> float:
        if score is None:
            raise MisuseError(f"found no single score in the judge's reply, which ends {reply[-100:]!r}")
        low, high = self._settings.range or (score, score)
        if not low <= score <= high:
            raise MisuseError(f"the judge gave {score:g}, which is not from {low:g} to {high:g}")
        return score


def _json_objects(text: str) -> Iterator[tuple[int, int, tuple[tuple[str, Any], ...]]]:
    """Each outermost one with its span, as pairs, so that a repeated key is seen."""
    decoder, end = json.JSONDecoder(object_pairs_hook=tuple, strict=False), 0
    for opening in list(re.finditer(r"\{\s*\"", text))[:_MOST_OBJECTS]:
        if opening.start() >= end:
            with suppress(ValueError, RecursionError):
                fields, end = decoder.raw_decode(text, opening.start())
                yield opening.start(), end, fields
