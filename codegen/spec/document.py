"""Reads a spec file into plain values, and remembers where each key was written."""

import contextlib
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import yaml

from .errors import Key, Position, Problem, clipped, printable, refuse_file, report

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 10_000  # after aliases are expanded

_TAG = "tag:yaml.org,2002:"
_CONSTRUCTED = ("int", "float", "bool", "null")
_KINDS = (*_CONSTRUCTED, "map", "seq", "str", "timestamp", "value", "merge")
_DECIMAL = re.compile(r"[-+]?(0|[1-9][0-9_]{0,30})")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffe\uffff]")
_STRAY = re.compile(r"^[ -\"$-~]*+([^#\n])", re.MULTILINE)  # a line's first tab or non-ASCII, before any comment

# By how PyYAML's own message starts.
_PLAINER = {
    "mapping values are not allowed": "a key cannot start here: check this line's indent, and the colon above it",
    "could not find expected ':'": "this is not `key: value`: a key ends with a colon and a space",
    "expected <block end>": "this does not belong to the mapping above it: check the indent",
    "expected ',' or": "this bracket is not closed, or lacks a comma between two of its entries",
    "found unexpected end": "this quote is not closed",
    "found character '`'": "a backtick has no meaning here: if it is a Markdown fence, delete the line",
    "but found another document": "a second document starts here, and a file holds one spec",
}


@dataclass(frozen=True)
class Document:
    path: str
    text: str
    values: object
    positions: Mapping[Key, Position]
    scalars: Mapping[Key, yaml.ScalarNode]
    aliased: frozenset[Key]  # the keys whose value is used again through an alias
    problems: tuple[Problem, ...]  # those that did not stop the reading

    def position(self, key: Key, offset: int | None = None) -> Position:
        """Where `key` is, or else the nearest section around it. With `offset`, where that character of its text is."""
        if offset is not None:
            return self._inside(self.scalars[key], offset)
        while key and key not in self.positions:
            key = key[:-1]
        return self.positions.get(key, Position())

    def _inside(self, node: yaml.ScalarNode, offset: int) -> Position:
        """YAML folds white space, so only the other characters count."""
        start, end, option = node.start_mark.index, node.end_mark.index, node.start_mark.name
        text = option or self.text
        written = [start + match.start() for match in re.finditer(r"\S", text[start:end])]
        if node.style in ("'", '"'):
            written.pop()
        to_the_end = len("".join(node.value[offset:].split()))
        return _position_after(text[: written[-to_the_end] if 0 < to_the_end <= len(written) else end], option)


def read_document(path: Path) -> Document:
    if path.suffix == ".py":
        raise refuse_file(path, "this is a module: give the spec that its first line names")
    with file_errors(path, "read the spec"), path.open("rb") as file:
        return decode_document(file.read(MAX_BYTES + 1), str(path))


@contextlib.contextmanager
def file_errors(path: Path, action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise refuse_file(path, f"cannot {action}: {error.strerror}") from None


def decode_document(data: bytes, path: str) -> Document:
    if len(data) > MAX_BYTES:
        raise refuse_file(path, "a spec may be 1 MB at most")
    return parse_document(decode_text(data), path)


def decode_text(data: bytes) -> str:
    """YAML tells its encodings apart as JSON does. Bytes of any other encoding do no harm in a comment."""
    return re.sub(r"\r\n?|[\u2028\u2029]", "\n", data.decode(json.detect_encoding(data), "replace"))


def parse_document(text: str, path: str) -> Document:
    text = "\n".join(line.rstrip() for line in text.split("\n"))
    if control := _CONTROL.search(text):
        at = _position_after(text[: control.start()])
        raise report(path, text, [Problem(at, f"control character U+{ord(control[0]):04X}: a spec is plain text")])
    strays = list(_stray_characters(text))
    # Reading on, with spaces for the blanks that resemble them, finds the file's other errors too.
    reader = _Reader(re.sub(r"[^\S\n]", " ", text))
    try:
        values = None if _STRAY.search(reader.text) else reader.read()
    except yaml.MarkedYAMLError as error:
        raise report(path, text, strays or [*reader.problems, _syntax_problem(error)]) from None
    if values is None:
        raise report(path, text, strays or [Problem(Position(), "the spec is empty: give arch, dtype and head_dim")])
    aliased = frozenset(key for key, node in reader.nodes.items() if node in reader.aliased)
    return Document(path, text, values, reader.positions, reader.scalars, aliased, (*strays, *reader.problems))


def parse_option(path: str, option: str, key: Key, column: int) -> Document:
    """What follows the `=` of an option, as the value of `key`, whose name starts after `column` characters."""
    option = re.sub(r"\s", " ", option)
    if strays := list(_stray_characters(option, option)):
        raise report(path, "", strays)
    start = option.index("=") + 1
    reader = _Reader(" " * start + printable(option[start:]), option)
    try:
        value = reader.read(key)
    except yaml.MarkedYAMLError as error:
        raise report(path, "", [*reader.problems, _syntax_problem(error)]) from None
    positions = reader.positions | {key: Position(1, column + 1, option)}
    return Document(path, "", value, positions, reader.scalars, frozenset(), tuple(reader.problems))


def _stray_characters(text: str, option: str = "") -> Iterator[Problem]:
    for number, line in enumerate(text.split("\n"), 1):
        if found := _STRAY.match(line):
            at, char = Position(number, found.end(), option), found[1]
            name = f"U+{ord(char):04X} {unicodedata.name(char, '')}".strip()
            cause = "a tab: YAML takes only spaces" if char == "\t" else f"{name}: outside comments, a spec is ASCII"
            yield Problem(at, cause)


def _syntax_problem(error: yaml.MarkedYAMLError) -> Problem:
    problem, at = error.problem or "", error.problem_mark
    if problem.startswith(("could not find", "expected ','", "found unexpected")):  # long after the place to mend
        at = error.context_mark or at
    plainer = [message for start, message in _PLAINER.items() if problem.startswith(start)]
    return Problem(_position(at), plainer[0] if plainer else ", ".join(filter(None, [error.context, problem]))[:200])


class _Reader(yaml.SafeLoader):
    """Stricter than `yaml.safe_load`, which keeps the last of two equal keys and reads 064 as 52."""

    def __init__(self, text: str, option: str = "") -> None:
        super().__init__(text)
        self.text, self.name = text, option  # every mark has the name
        self.positions: dict[Key, Position] = {}
        self.nodes: dict[Key, yaml.Node] = {}
        self.aliased: set[yaml.Node] = set()
        self.problems: list[Problem] = []
        self.count = self.depth = 0

    @property
    def scalars(self) -> dict[Key, yaml.ScalarNode]:
        return {key: node for key, node in self.nodes.items() if isinstance(node, yaml.ScalarNode)}

    def read(self, key: Key = ()) -> object:
        try:
            root = self.get_single_node()
        except (ValueError, OverflowError):  # PyYAML lets these escape
            raise _fatal(self.get_mark(), "this escape or directive is out of range") from None
        self.count = 0
        if root is None:
            return None
        return self._entry(root, root, key) if key else self._value(root, key)

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """The limits hold for the text as it is parsed, and again in `_value` for what its aliases expand to."""
        event = self.peek_event()  # type: ignore[no-untyped-call]
        self._descend(event.start_mark)
        node = super().compose_node(parent, index)
        self.depth -= 1
        if isinstance(event, yaml.AliasEvent):
            self.aliased.add(node)
        return node

    def _descend(self, mark: Any) -> None:
        if self.depth > MAX_DEPTH:
            raise _fatal(mark, f"nested more than {MAX_DEPTH} levels deep")
        if self.count > MAX_VALUES:
            raise _fatal(mark, f"the spec expands to more than {MAX_VALUES} values")
        self.count, self.depth = self.count + 1, self.depth + 1

    def _value(self, node: yaml.Node, key: Key) -> object:
        self._descend(node.start_mark)
        if node.tag.removeprefix(_TAG) not in _KINDS:
            self._note(node, f"the tag {clipped(node.tag.replace(_TAG, '!!'))} has no meaning in a spec")
        value: object
        if isinstance(node, yaml.MappingNode):
            value = self._mapping(node, key)
        elif isinstance(node, yaml.SequenceNode):
            value = [self._entry(item, item, (*key, str(index))) for index, item in enumerate(node.value)]
        else:
            value = self._scalar(node)
        self.depth -= 1
        return value

    def _entry(self, name: yaml.Node, node: yaml.Node, key: Key) -> object:
        self.positions[key], self.nodes[key] = _position(name.start_mark), node
        return self._value(node, key)

    def _mapping(self, node: yaml.MappingNode, key: Key) -> dict[str, object]:
        """What is merged comes first, so that the mapping's own keys replace it, values and positions alike."""
        values: dict[str, object] = {}
        seen: dict[str, yaml.Node] = {}
        for name, value in sorted(node.value, key=lambda pair: pair[0].tag != _TAG + "merge"):
            if not isinstance(name, yaml.ScalarNode):
                self._note(name, "a key must be a plain name")
            elif name.tag == _TAG + "merge":
                values |= self._merged(value, key)
            elif name.value in seen:
                first = _position(seen[name.value].start_mark).line
                self._note(name, f"`{clipped(name.value)}` is given twice", f"first on line {first}")
            else:
                seen[name.value] = name
                values[name.value] = self._entry(name, value, (*key, name.value))
        return values

    def _merged(self, node: yaml.Node, key: Key) -> dict[str, object]:
        merged: dict[str, object] = {}
        for source in reversed(node.value) if isinstance(node, yaml.SequenceNode) else [node]:
            if not isinstance(source, yaml.MappingNode):
                raise _fatal(source.start_mark, "`<<` merges mappings only")
            merged |= cast(dict[str, object], self._value(source, key))
        return merged

    def _scalar(self, node: yaml.Node) -> object:
        self.count += len(node.value) // 100  # or aliases of one long text could expand to gigabytes
        kind = node.tag.removeprefix(_TAG)
        if kind == "int" and not _DECIMAL.fullmatch(node.value):
            self._note(node, f"write {clipped(node.value)} as a decimal number with no leading zero")
            return node.value
        try:
            return self.construct_object(node) if kind in _CONSTRUCTED else node.value
        except (ValueError, LookupError, OverflowError):
            raise _fatal(node.start_mark, f"`{clipped(node.value)}` is not a valid {kind}") from None

    def _note(self, node: yaml.Node, message: str, label: str = "") -> None:
        self.problems.append(Problem(_position(node.start_mark), message, label))


def _fatal(mark: Any, message: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=message, problem_mark=mark)


def _position(mark: Any) -> Position:
    return Position(mark.line + 1, mark.column + 1, mark.name) if mark else Position()


def _position_after(text: str, option: str = "") -> Position:
    return Position(text.count("\n") + 1, len(text) - text.rfind("\n"), option)
