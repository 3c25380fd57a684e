"""Follows the fixes in an error message as a user would: from the printed words alone."""

import copy
import re

import yaml


def offered_fixes(message):
    """For each error in `message`, the edits listed under it."""
    errors = re.split(r"^(?=\S)", message, flags=re.MULTILINE)[1:]
    return [re.findall(r"^    (\S.*?)(?:    .*)?$", error.partition("fits:\n")[2], re.MULTILINE) for error in errors]


def with_fix(values, edit):
    values = copy.deepcopy(values)
    removing = edit.startswith("remove ")
    changes = dict.fromkeys(edit.removeprefix("remove ").split(" and ")) if removing else yaml.safe_load(f"{{{edit}}}")
    for dotted, value in changes.items():
        *sections, name = dotted.split(".")
        section = values
        for inner in sections:
            section[inner] = dict(section.get(inner) or {})
            section = section[inner]
        section[name] = value
        if removing:
            del section[name]
    return values
