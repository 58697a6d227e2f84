"""Catch LaTeX in a config's prompt text that YAML or the template's braces would turn into something else."""

import re
import string

from megatron_grpo.config.sections.data import DataConfig
from megatron_grpo.errors import InputError

_ESCAPES = {"\a": "a", "\b": "b", "\f": "f", "\v": "v", "\x1b": "e", "\t": "t", "\r": "r"}
# A tab or a carriage return may be meant, so those count only at the start of a common command.
_EATEN = re.compile(r"[\x07\x08\x0c\x0b\x1b][a-z]+|\t(ext[a-z]*(?=\{)|imes\b|heta\b|frac\b)|\r(ight|angle)")

# The end of a text whose next brace opens an argument of a LaTeX command.
_BEFORE_ARGUMENT = re.compile(
    r"""(
        \\(?P<name>[A-Za-z]+)\*?(\[[^\]]*\])?
      | \\(boxed|fbox|sqrt|text[a-z]*|math[a-z]+|[dt]?frac)[ ]+
      | \\([dt]?frac|binom)[ ]*\{[^{}]*\}[ ]*
    )\Z""",
    re.VERBOSE,
)
# These take no argument, so in `{a}\times{b}` the braces can only be a column's.
_NO_ARGUMENT = re.compile(
    r"[nrt]|times|cdot|div|pm|mp|[lg]eq?|neq?|[lg]t|approx|equiv|sim|to|in|mid|cup|cap|b?mod|q?quad|[lc]?dots|circ"
)


def check_latex(config: DataConfig) -> None:
    templates = {"data.prompt_template": config.prompt_template}
    templates |= {f"data.mixture.{name}.prompt_template": each.prompt_template for name, each in config.mixture.items()}
    templates |= {f"data.eval.{name}.prompt_template": each.prompt_template for name, each in config.eval_sets.items()}
    texts = templates | {"data.system_prompt": config.system_prompt, "data.assistant_prefix": config.assistant_prefix}
    for key, text in texts.items():
        if eaten := _EATEN.search(text or ""):
            meant = f"\\{_ESCAPES[eaten[0][0]]}{eaten[0][1:]}"
            raise InputError(
                f"{key}: the {meant[:2]} of {meant} was read as a control character; "
                f"put the text in single quotes, or write \\{meant}"
            )
    for key, template in templates.items():
        _check_arguments(key, template or "")


def _check_arguments(key: str, template: str) -> None:
    before = ""  # the prompt so far, with a digit for each column
    for literal, name, _, _ in string.Formatter().parse(template):
        before += literal + "{}" if name == "" else literal
        if not name:
            continue
        if (command := _BEFORE_ARGUMENT.search(before[-200:])) and not _NO_ARGUMENT.fullmatch(command["name"] or ""):
            written, field = command[0].replace("{", "{{").replace("}", "}}"), "{" + name + "}"
            raise InputError(
                f"{key}: {written}{field} would put the column {name!r} there, without the braces; "
                f"write {written}{{{field}}} to keep it as text, or {written}{{{{{field}}}}} for the column in braces"
            )
        before += "0"
