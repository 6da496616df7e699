"""The entries of JSON Schemas, and of the routes in an OpenAPI document."""

from tests.release.surface.annotations import shown
from tests.release.surface.compare import ANY, bound

_BOUNDS = {
    **dict.fromkeys(("minimum", "exclusiveMinimum", "minLength", "minItems"), "least"),
    **dict.fromkeys(("maximum", "exclusiveMaximum", "maxLength", "maxItems"), "most"),
}
_RULES = ("pattern", "format", "multipleOf", "uniqueItems", "minProperties", "maxProperties", "propertyNames")


def model(key, kind):
    """Of a pydantic model that users fill in."""
    schema = kind.model_json_schema()
    return _fields(key, schema, schema, "takes")


def routes(document):
    found = {}
    for path, operations in document["paths"].items():
        for verb, operation in operations.items():
            found[key := f"route {verb.upper()} {path}"] = {}
            for each in operation.get("parameters", ()):
                name = f"{key} {each['in']}:{each['name']}"
                found |= _fields(name, each["schema"], document, "takes", each.get("required"))
            for body in operation.get("requestBody", {}).get("content", {}).values():
                needed = operation["requestBody"].get("required")
                found |= _fields(f"{key} body", body["schema"], document, "takes", needed)
            for media, body in operation["responses"]["200"].get("content", {}).items():
                found |= _fields(f"{key} response", body.get("schema", {}), document, "gives")
                found[f"{key} response"]["is"] = media
            for body in operation["responses"].get("404", {}).get("content", {}).values():
                found |= _fields("route error", body["schema"], document, "gives")
    return found


def _choices(schema, root, above):
    """Each with the references that led to it. A schema inside itself is not followed again."""
    if reference := schema.get("$ref"):
        if reference in above:
            return [({"type": "object"}, above)]
        target = root
        for step in reference.split("/")[1:]:
            target = target[step]
        return _choices(target, root, (*above, reference))
    if parts := schema.get("anyOf") or schema.get("oneOf"):
        return [each for part in parts for each in _choices(part, root, above)]
    return [(schema, above)]


def _fields(key, schema, root, side, needed=False, above=()):
    facets, found, types = {}, {}, set()
    for choice, path in _choices(schema, root, above):
        values = [
            shown(each) for each in ([choice["const"]] if "const" in choice else choice.get("enum", ()))
        ]
        if values and side == "gives":  # a response may gain values, as an enum may
            facets["has"] = sorted({*facets.get("has", ()), *values})
        types.update(values if values and side == "takes" else [choice.get("type", ANY)])
        if side == "takes":
            for name, facet in _BOUNDS.items():
                if name in choice:
                    facets[facet] = bound(choice[name], name.startswith("exclusive"))
            if rules := [f"{name} {shown(choice[name])}" for name in _RULES if name in choice]:
                facets["rules"] = sorted({*facets.get("rules", ()), *rules})
        inner = {f".{name}": each for name, each in choice.get("properties", {}).items()}
        for word in ("items", "additionalProperties", "contentSchema"):
            if isinstance(choice.get(word), dict):
                inner["*"] = choice[word]
        for name, each in inner.items():
            found |= _fields(f"{key} {name}", each, root, side, name[1:] in choice.get("required", ()), path)
    if needed:
        facets["required" if side == "takes" else "always"] = True
    if side == "takes" and not isinstance(schema.get("default", {}), dict):
        facets["default"] = shown(schema["default"])
    return {key: {side: sorted(types), **facets}} | found
