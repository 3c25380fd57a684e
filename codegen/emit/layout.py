"""Lays out rendered text as a formatter would, so that a template can write each statement on one line."""

import re

WIDTH = 120

# A definition, or a statement that ends in a call: what precedes its last list of arguments, that list, and the rest.
_DEFINITION = re.compile(r"( *)(def \w+\()(.*)(\) -> .*:)")
_CALL = re.compile(r"( *)((?:[\w, ]+ = |return )?[\w.]+(?:\([\w., ]*\)\.\w+)?\()(.*)(\))")


def lay_out(text: str) -> str:
    """A line of nothing but blanks is where a macro had nothing to say, and goes."""
    lines = re.sub(r"(?m)^ +\n", "", text).split("\n")
    return "\n".join(_wrapped(line) if len(line) > WIDTH else line for line in lines)


def _wrapped(line: str) -> str:
    if not (match := _DEFINITION.fullmatch(line) or _CALL.fullmatch(line)) or not (items := _items(match[3])):
        return line
    indent, opening, listed, closing = match.groups()
    inside = [listed] if len(indent) + 4 + len(listed) <= WIDTH else [f"{item}," for item in items]
    return "\n".join([indent + opening, *(f"{indent}    {each}" for each in inside), indent + closing])


def _items(listed: str) -> list[str]:
    """What the outermost commas part, or nothing if the list's own bracket closes inside it."""
    items, depth = [""], 0
    for char in listed:
        depth += (char in "([{") - (char in ")]}")
        if depth < 0:
            return []
        if char == "," and not depth:
            items.append("")
        else:
            items[-1] += char
    return [item.strip() for item in items]
