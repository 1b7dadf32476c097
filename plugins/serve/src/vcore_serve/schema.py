"""What a client may give a model, as a JSON schema that is derived from the model's request type."""

from functools import cache
from typing import Any

from vcore.request import Request

Schema = dict[str, Any]

ALIASES = {"input_reference": "image"}
_OPENAI: dict[str, Schema] = {
    "model": {"type": "string", "description": "By default the server's first"},
    "size": {"type": "string", "pattern": "^[0-9]{1,6}x[0-9]{1,6}$", "description": "WIDTHxHEIGHT"},
    "input_reference": {"type": "string", "format": "binary", "description": "The same as image"},
}
_LORA: Schema = {
    "anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}],
    "description": "NAME or NAME:STRENGTH, of those that /v1/models lists",
}
_PATHS = ("path", "file-path", "directory-path", "uri")


def _inlined(node: Any, definitions: Schema, within: tuple[str, ...] = ()) -> Any:
    if isinstance(node, list):
        return [_inlined(item, definitions, within) for item in node]
    if not isinstance(node, dict):
        return node
    own = {key: _inlined(value, definitions, within) for key, value in node.items() if key != "$ref"}
    if (name := node.get("$ref", "").rpartition("/")[2]) and name not in within:
        return _inlined(definitions[name], definitions, (*within, name)) | own
    return own


def mentions(node: Any, key: str, values: tuple[str, ...]) -> bool:
    if isinstance(node, dict):
        return node.get(key) in values or any(mentions(item, key, values) for item in node.values())
    return isinstance(node, list) and any(mentions(item, key, values) for item in node)


def kinds(field: Schema) -> set[str]:
    """The JSON types that a field takes."""
    return {option.get("type", "any") for option in field.get("anyOf", [field])} - {"null"}


@cache
def fields_of(request_type: type[Request]) -> dict[str, Schema]:
    """Without those that name a path or a URL, which would let a client read the server's files."""
    schema = request_type.model_json_schema()
    fields = _inlined(schema["properties"], schema.get("$defs", {}))
    fields = {
        name: field for name, field in fields.items() if not mentions(field, "format", _PATHS) or "media" in field
    }
    # A default comes from the checkpoint, and not from the type.
    fields = {name: {key: x for key, x in field.items() if key != "default"} for name, field in fields.items()}
    return fields | ({"lora": _LORA} if "lora" in request_type.model_fields else {})


def is_shown(name: str, fields: Schema) -> bool:
    """Whether clients may see the operator's value for a field, which must hold no path."""
    return name in fields and name != "lora" and not name.endswith("_options")


def body_schema(model: str, request_type: type[Request]) -> Schema:
    properties = fields_of(request_type) | _OPENAI | {"model": _OPENAI["model"] | {"enum": [model]}}
    return {
        "title": model,
        "type": "object",
        "properties": properties,
        "required": ["prompt"],
        "additionalProperties": False,
    }
