"""A user's JSON Schema as a tree of fields. What cannot be taken from a document is refused here."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Protocol
from urllib.parse import unquote

import msgspec

from mmserve.documents.fields.patterns import Matcher, Patterns
from mmserve.errors import BadOption

MAX_SCHEMA_BYTES = 256 * 1024
MAX_FIELDS = 500
MAX_DEPTH = 32  # of schemas within schemas, a $ref or an anyOf counting as one
MAX_STEPS = 20 * MAX_FIELDS  # a few $refs that name each other twice would unfold for ever
SCALARS = ("number", "integer", "boolean", "string")  # where several are allowed, the first is tried
TYPES = (*SCALARS, "object", "array")
# What people write in place of a schema, as in {"total": "number"}.
SHORTHANDS = {
    **{name: {"type": name} for name in SCALARS},
    **{name: {"type": "string", "format": name} for name in ("date", "time", "date-time", "email", "uri")},
    "str": {"type": "string"},
    "int": {"type": "integer"},
    "float": {"type": "number"},
    "bool": {"type": "boolean"},
}
UNSUPPORTED = ("not", "if", "prefixItems", "patternProperties", "dependentSchemas", "$dynamicRef")
EXAMPLE = '{"type": "object", "properties": {"total": {"type": "number"}}}'

Node = dict[str, Any]


class PydanticModel(Protocol):
    def model_json_schema(self) -> Node: ...


SchemaSource = Mapping[str, Any] | PydanticModel | str | os.PathLike[str]


class Keywords(msgspec.Struct, rename="camel", frozen=True):
    """Those that describe or limit one value."""

    title: str | None = None
    description: str | None = None
    format: str | None = None
    enum: tuple[str | bool | int | float | None, ...] = ()
    pattern: str | None = None
    minimum: float = -math.inf
    maximum: float = math.inf
    exclusive_minimum: float = -math.inf
    exclusive_maximum: float = math.inf
    min_length: int = 0
    max_length: int | None = None
    max_items: int | None = None


@dataclass(frozen=True, eq=False)
class Field:
    path: tuple[str, ...]  # the names that lead to it; an array's items have the array's
    type: str
    keywords: Keywords
    properties: dict[str, "Field"]
    items: "Field | None" = None
    matches: Matcher | None = None  # of its pattern

    def leaves(self) -> Iterator["Field"]:
        """Its scalars and arrays, through any objects."""
        if self.type != "object":
            yield self
        for each in self.properties.values():
            yield from each.leaves()


ANY_TEXT = Field((), "string", Keywords(), {})


def refuse(reason: str) -> NoReturn:
    raise BadOption(f"schema: {reason}", "schema")


def schema_text(source: SchemaSource) -> str:
    """The JSON of a mapping, of a pydantic model, or in the file at a path. Raises `BadOption`."""
    if isinstance(source, str) and source.lstrip().startswith("{"):
        return source
    if isinstance(source, str | os.PathLike):
        try:
            with Path(source).expanduser().open("rb") as file:
                return json.dumps(decode(file.read(MAX_SCHEMA_BYTES + 1)), ensure_ascii=False)
        except OSError as error:
            refuse(f"{source} cannot be read ({error.strerror}); name a file that holds a JSON Schema")
    try:
        schema = dict(source) if isinstance(source, Mapping) else source.model_json_schema()
        return json.dumps(schema, ensure_ascii=False)
    except (AttributeError, TypeError, ValueError):
        refuse("give a dictionary of JSON's types, a pydantic model, or the path of a JSON file")


def decode(text: str | bytes) -> Any:
    if len(text) > MAX_SCHEMA_BYTES:
        refuse(f"it is larger than {MAX_SCHEMA_BYTES // 1024} KiB; ask for fewer fields")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        refuse(f"it is not JSON ({error}); write it like {EXAMPLE}")


def parse_schema(text: str, patterns: Patterns | None = None) -> Field:
    """Takes a schema, a `response_format` that holds one, or names with their types. Raises `BadOption`."""
    root = decode(text)
    for wrapper in ("json_schema", "schema"):
        if isinstance(root, dict) and "properties" not in root and isinstance(root.get(wrapper), dict):
            root = root[wrapper]
    if not isinstance(root, dict):
        refuse(f"it is not a JSON object; write it like {EXAMPLE}")
    parser = SchemaParser(root, patterns or Patterns())
    field = parser.field(root if is_schema(root) else {"properties": root}, (), 0)
    if field.type in SCALARS:
        refuse(f"it names no fields; write it like {EXAMPLE}")
    return field


def is_schema(node: Node) -> bool:
    """As against names with their types, of which one may well be `type` or `items`."""
    return node.get("type") in ("object", "array") or any(
        key in node for key in ("properties", "$schema", "$ref", "$defs", "allOf", "anyOf", "oneOf")
    )


def types_of(node: Node) -> list[Any]:
    named = node.get("type")
    return named if isinstance(named, list) else [] if named is None else [named]


class SchemaParser:
    def __init__(self, root: Node, patterns: Patterns) -> None:
        self._patterns = patterns
        self._root = root
        self._num_fields = 0
        self._num_steps = 0

    def field(self, given: Any, path: tuple[str, ...], depth: int, *, is_in_array: bool = False) -> Field:
        place = ".".join(path) or "its root"
        self._num_fields += 1
        if self._num_fields > MAX_FIELDS:
            refuse(f"it has more than {MAX_FIELDS} fields; ask for fewer")
        node = self._flatten(given, place, depth)
        keywords = read_keywords(node, place)
        kind = choose_type(node, place)
        if kind == "array":
            if is_in_array:
                refuse(f"{place} is an array within an array, which no table holds; make it a string")
            if isinstance(node.get("items"), list):
                refuse(f"{place} lists its items one by one; give `items` one schema")
            items = self.field(node.get("items", {}), path, depth + 1, is_in_array=True)
            return Field(path, kind, keywords, {}, items)
        named = node.get("properties") if kind == "object" else {}
        if not isinstance(named, dict) or (kind == "object" and not named):
            refuse(f"{place} is an object that names no properties; list the ones to look for")
        properties = {
            name: self.field(each, (*path, name), depth + 1, is_in_array=is_in_array)
            for name, each in named.items()
        }
        try:
            matches = self._patterns.matcher(keywords.pattern) if keywords.pattern else None
        except ValueError as error:
            refuse(f"the pattern of {place} {error}")
        return Field(path, kind, keywords, properties, matches=matches)

    def _flatten(self, given: Any, place: str, depth: int) -> Node:
        """One schema, with no $ref, allOf, anyOf or oneOf at its top."""
        self._num_steps += 1
        if depth > MAX_DEPTH or self._num_steps > MAX_STEPS:
            refuse(f"{place[:80]} holds itself, or is nested too deeply; write out the levels that you need")
        node = dict(spelled_out(given, place))
        if keyword := next(filter(node.__contains__, UNSUPPORTED), None):
            refuse(f"{place} uses `{keyword}`, which does not say what to look for; remove it")
        if "const" in node:
            node["enum"] = [node.pop("const")]
        bases = [self._resolve(node.pop("$ref"), place)] if "$ref" in node else []
        bases += branches(node, "allOf", place)
        flat = [self._flatten(base, place, depth + 1) for base in bases]
        for keyword in ("anyOf", "oneOf"):
            if choices := [self._flatten(each, place, depth + 1) for each in branches(node, keyword, place)]:
                flat.append(one_choice(choices, place))
        merged: Node = {}
        for each in (*flat, node):
            both = [part.get("properties") for part in (merged, each)]
            merged |= each
            if all(isinstance(part, dict) for part in both):
                merged["properties"] = {name: part[name] for part in both if part for name in part}
        return merged

    def _resolve(self, reference: Any, place: str) -> Node:
        if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
            refuse(f"the $ref of {place} points outside the schema; copy its target into $defs")
        target: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            steps = {str(i): each for i, each in enumerate(target)} if isinstance(target, list) else target
            target = steps.get(name) if isinstance(steps, dict) else None
        if not isinstance(target, dict):
            refuse(f"the $ref of {place} points to {reference[:80]}, where there is no schema")
        # A model's title is the name of its class, which no document prints.
        return {key: value for key, value in target.items() if key != "title"}


def spelled_out(given: Any, place: str) -> Node:
    if isinstance(given, dict):
        named = given.get("type")
        return given | SHORTHANDS.get(named, {}) if isinstance(named, str) else given
    if isinstance(given, str):
        return SHORTHANDS.get(given, {"description": given})
    if isinstance(given, list) and len(given) == 1:
        is_record = isinstance(given[0], dict) and not is_schema(given[0]) and set(given[0]) != {"type"}
        return {"type": "array", "items": {"properties": given[0]} if is_record else given[0]}
    if given is True:
        return {}
    refuse(f'{place} is not a schema; write it like {{"type": "string"}}')


def branches(node: Node, keyword: str, place: str) -> list[Any]:
    listed = node.pop(keyword, [])
    if not isinstance(listed, list):
        refuse(f"`{keyword}` of {place} must be a list of schemas")
    return listed


def one_choice(choices: list[Node], place: str) -> Node:
    """Every field may be null, so that choice is none."""
    real = [each for each in choices if types_of(each) != ["null"] and set(each) != {"required"}]
    if len(real) <= 1:
        return real[0] if real else {}
    if all(isinstance(each.get("enum"), list) for each in real):
        return {"enum": [option for each in real for option in each["enum"]]}
    kinds = [choose_type(each, place) for each in real]
    if not set(kinds) <= set(SCALARS):
        refuse(f"{place} may have one of several shapes; give it one, since any field may be null")
    return min(zip(kinds, real, strict=True), key=lambda pair: SCALARS.index(pair[0]))[1]


def read_keywords(node: Node, place: str) -> Keywords:
    # Draft 4 had booleans for these, beside `minimum` and `maximum`.
    given = {
        key: value
        for key, value in node.items()
        if not (key.startswith("exclusive") and isinstance(value, bool))
    }
    try:
        return msgspec.convert(given, Keywords)
    except msgspec.ValidationError as error:
        refuse(f"{place} has a keyword of the wrong type ({error})")


def choose_type(node: Node, place: str) -> str:
    named = [kind for kind in types_of(node) if kind != "null"]
    if unknown := [kind for kind in named if kind not in TYPES]:
        refuse(f"{place} has the type {str(unknown[0])[:40]}; choose one of {', '.join(TYPES)}")
    if len(named) > 1 and not set(named) <= set(SCALARS):
        refuse(f"{place} may have one of several shapes; give it one, since any field may be null")
    if named:
        return str(min(named, key=TYPES.index))
    return "object" if "properties" in node else "array" if "items" in node else "string"
