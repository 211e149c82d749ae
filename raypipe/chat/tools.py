"""Tools and their calls, in the shapes that transformers documents."""

from typing import Any

from raypipe.chat.stored import decoded, first_of, listed

SAMPLE_TOOL = {
    "type": "function",
    "function": {"name": "sample", "description": "Tool.", "parameters": {"type": "object", "properties": {}}},
}
_SCHEMAS = "input_schema", "inputSchema", "parametersJsonSchema"


def is_call(call: Any) -> bool:
    function = decoded(call.get("function") or call) if isinstance(call, dict) else None
    return isinstance(function, dict) and "name" in function


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """The object that holds the name of a call or of a tool."""
    return call.get("function") or call


def as_function(call: Any) -> Any:
    return {"type": "function", "function": call} if isinstance(call, dict) and "function" not in call else call


def with_decoded(value: Any, key: str) -> Any:
    is_text = isinstance(value, dict) and isinstance(value.get(key), str)
    return value | {key: decoded(value[key])} if is_text else value


def read_tools(stored: Any) -> Any:
    """Reads the layouts of OpenAI, Anthropic, Bedrock and Gemini. An object of another layout is left as it is."""
    if isinstance(stored, dict) and isinstance(stored.get("tools"), list):
        stored = stored["tools"]
    if isinstance(stored, dict) and not is_call(stored) and not _declarations(stored):
        return stored or None
    tools = [_read_tool(tool) for entry in listed(stored) for tool in _declarations(entry) or [entry]]
    if not _may_have_null(tools):
        return tools or None
    # A schema may give null as a default. Any other null shows that Arrow has added keys.
    bare = _without_null_keys(tools)
    return (tools if _without_null_keys(tools, "default") == tools else bare) or None


def _declarations(entry: Any) -> Any:
    return isinstance(entry, dict) and first_of(entry, "functionDeclarations", "function_declarations")


def _read_tool(tool: Any) -> Any:
    if not isinstance(tool, dict):
        return tool
    tool = tool.get("toolSpec") or tool
    if not tool.keys().isdisjoint(_SCHEMAS) and isinstance(schema := decoded(first_of(tool, *_SCHEMAS)), dict):
        rest = {key: value for key, value in tool.items() if key not in _SCHEMAS}
        return as_function(rest | {"parameters": decoded(schema.get("json", schema))})
    tool = with_decoded(with_decoded(tool, "function"), "parameters")
    return tool | {"function": with_decoded(tool["function"], "parameters")} if tool.get("function") else tool


def _may_have_null(value: Any) -> bool:
    """Searching the printed value is much quicker than a walk through it. A text may give a false alarm."""
    return "None" in repr(value)


def _without_null_keys(value: Any, kept: str | None = None) -> Any:
    if isinstance(value, dict):
        return {key: _without_null_keys(item, kept) for key, item in value.items() if item is not None or key == kept}
    return [_without_null_keys(item, kept) for item in value] if isinstance(value, list) else value


def without_added_nulls(call: dict[str, Any], tools: Any) -> dict[str, Any]:
    """Arrow gives the arguments of each call the keys of all other calls, as nulls, and they survive in JSON.

    A null stays only where the tool's schema asks for it. Arguments that are JSON text have no added keys.
    """
    function = function_of(call)
    key = "arguments" if function.get("arguments") is not None else "parameters"
    if not (isinstance(function.get(key), dict) and _may_have_null(function[key])):
        return call
    known = [function_of(tool) for tool in tools if is_call(tool)] if isinstance(tools, list) else []
    schema = next((tool.get("parameters") for tool in known if tool["name"] == function["name"]), None)
    function = function | {key: _meant(function[key], schema)}
    return call | {"function": function} if call.get("function") else function


def _meant(value: Any, schema: Any) -> Any:
    if isinstance(value, list):
        return [_meant(item, _part(schema, "items")) for item in value]
    if not isinstance(value, dict):
        return value
    properties, required = _part(schema, "properties"), _part(schema, "required")
    return {
        key: _meant(item, _part(properties, key))
        for key, item in value.items()
        if item is not None or (isinstance(required, list) and key in required) or _allows_null(_part(properties, key))
    }


def _part(schema: Any, key: str) -> Any:
    return schema.get(key) if isinstance(schema, dict) else None


def _allows_null(schema: Any) -> bool:
    return bool(_part(schema, "nullable")) or "'null'" in repr([_part(schema, "type"), _part(schema, "anyOf")])
