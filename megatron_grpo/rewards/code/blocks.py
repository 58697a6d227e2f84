"""Find the program in a completion."""

import re

_OPENING = re.compile(r"( *+)(`{3,}+|~{3,}+)[ \t]*+([\w+#.-]*+)[^`]*+")
_OPENING_AFTER_TEXT = re.compile(r"( *+).*[^`](`{3,}+)([\w+#.-]*+)\s*+")
_PYTHON = re.compile(r"(?i)|py(thon|py)?[\d.]*")


def last_code_block(text: str) -> str | None:
    """The last fenced block that is Python or names no language. One that is never closed runs to the end."""
    found, lines = None, iter(text.replace("\r\n", "\n").split("\n"))
    for line in lines:
        if line.count("```") == 2 and line.strip("` "):  # a span in a sentence
            continue
        if not (opening := _OPENING.fullmatch(line) or _OPENING_AFTER_TEXT.fullmatch(line)):
            continue
        indent, fence, language = opening.groups()
        code = []
        for inner in lines:
            before, closed, after = inner.partition(fence)
            stands_alone = not before.strip() and len(before) < len(indent) + 4
            ends_the_code = before.strip() and not after.strip() and "#" not in before
            is_last = closed and (stands_alone or ends_the_code)
            code.append((before if is_last else inner).removeprefix(indent))
            if is_last:
                break
        if _PYTHON.fullmatch(language) and "".join(code).strip():
            found = "\n".join(code)
    return found
