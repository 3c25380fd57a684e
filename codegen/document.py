"""Reads a spec file into plain values, and remembers where each key was written."""

import codecs
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import yaml

from .errors import Key, Position, SpecError, diagnostic

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 10_000  # after aliases are expanded

_TAG = "tag:yaml.org,2002:"
_DECIMAL = re.compile(r"[-+]?(0|[1-9][0-9_]{0,30})")


@dataclass(frozen=True)
class Document:
    path: str
    text: str
    values: object
    positions: Mapping[Key, Position]
    scalars: Mapping[Key, yaml.ScalarNode]

    def position(self, key: Key) -> Position:
        """Where `key` is, or else the nearest section around it that the file has."""
        while key and key not in self.positions:
            key = key[:-1]
        return self.positions.get(key, Position())

    def position_inside(self, key: Key, offset: int) -> Position:
        """Where a character of the text at `key` is. YAML folds white space, so only the other characters count."""
        node = self.scalars[key]
        start, end = node.start_mark.index, node.end_mark.index
        written = [start + match.start() for match in re.finditer(r"\S", self.text[start:end])]
        if node.style in ("'", '"'):
            written.pop()
        to_the_end = len("".join(node.value[offset:].split()))
        return _position_after(self.text[: written[-to_the_end] if 0 < to_the_end <= len(written) else end])

    def diagnostic(
        self, key: Key, message: str, label: str = "", notes: Sequence[str] = (), offset: int | None = None
    ) -> str:
        at = self.position(key) if offset is None else self.position_inside(key, offset)
        return diagnostic(self.path, self.text, at, message, label, notes)


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise SpecError(f"{path}: error: cannot read the spec: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise SpecError(f"{path}: error: a spec may be 1 MB at most")
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return parse_document(data.decode(encoding), str(path))
    except UnicodeDecodeError as error:
        at = _position_after(data[: error.start].decode(encoding, "replace"))
        raise SpecError(diagnostic(str(path), "", at, "the file is neither UTF-8 nor UTF-16 text")) from None


def parse_document(text: str, path: str) -> Document:
    try:
        reader = _Reader(text)
        root = reader.get_single_node()
        values = None if root is None else reader.value_of(root, ())
    except yaml.MarkedYAMLError as error:
        message = ", ".join(filter(None, [error.context, error.problem]))
        raise SpecError(diagnostic(path, text, _position(error.problem_mark), message)) from None
    except yaml.reader.ReaderError as error:
        at = _position_after(text[: error.position])
        raise SpecError(diagnostic(path, text, at, f"control character U+{error.character:04X} in the spec")) from None
    except RecursionError:
        raise SpecError(diagnostic(path, "", Position(), f"nested more than {MAX_DEPTH} levels deep")) from None
    return Document(path, text, values, reader.positions, reader.scalars)


class _Reader(yaml.SafeLoader):
    """Stricter than `yaml.safe_load`, which keeps the last of two equal keys and reads 064 as 52."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.positions: dict[Key, Position] = {}
        self.scalars: dict[Key, yaml.ScalarNode] = {}
        self.values_read = 0

    def value_of(self, node: yaml.Node, key: Key) -> object:
        self.values_read += 1
        if len(key) > MAX_DEPTH:
            raise _problem(node, f"nested more than {MAX_DEPTH} levels deep")
        if self.values_read > MAX_VALUES:
            raise _problem(node, f"the spec expands to more than {MAX_VALUES} values")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key)
        if isinstance(node, yaml.SequenceNode):
            return [self.value_of(item, (*key, str(index))) for index, item in enumerate(node.value)]
        self.scalars[key] = cast(yaml.ScalarNode, node)
        return self._scalar(node)

    def _mapping(self, node: yaml.MappingNode, key: Key) -> dict[str, object]:
        merged: dict[str, object] = {}
        own: dict[str, object] = {}
        for name, value in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise _problem(name, "a key must be a plain name")
            if name.tag == _TAG + "merge":
                merged |= self._merged(value, key)
            elif name.value in own:
                raise _problem(name, f"`{name.value}` is given twice")
            else:
                own[name.value] = self.value_of(value, (*key, name.value))
                self.positions[(*key, name.value)] = _position(name.start_mark)
        return merged | own

    def _merged(self, node: yaml.Node, key: Key) -> dict[str, object]:
        merged: dict[str, object] = {}
        for source in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            values = self.value_of(source, key)
            if not isinstance(values, dict):
                raise _problem(source, "`<<` merges mappings only")
            merged = values | merged
        return merged

    def _scalar(self, node: yaml.Node) -> object:
        kind = node.tag.removeprefix(_TAG)
        if kind == "int" and not _DECIMAL.fullmatch(node.value):
            raise _problem(node, f"write {node.value} as a decimal number with no leading zero")
        if kind not in ("int", "float", "bool", "null"):
            return node.value
        try:
            return self.construct_object(node)
        except (ValueError, KeyError, IndexError):
            raise _problem(node, f"`{node.value}` is not a valid {kind}") from None


def _problem(node: yaml.Node, message: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=message, problem_mark=node.start_mark)


def _position(mark: yaml.Mark | None) -> Position:
    return Position(mark.line + 1, mark.column + 1) if mark else Position()


def _position_after(text: str) -> Position:
    return Position(text.count("\n") + 1, len(text) - text.rfind("\n"))
