"""Tools' and outputs' schemas, as each provider is shown them."""

import copy
import json
import re
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, Field, create_model

import perdure
from perdure import Agent, tool
from perdure.kernel.tools.tool import ToolSpec
from tests.providers.wires import CHAT, MESSAGES, NAME, WEATHER, Call, ask, model_for
from tests.support.model_server import Status


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]


class Home(BaseModel):
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]]
    # Named like keywords, to catch a translation that cannot tell the two apart.
    minimum: str = "none"
    definitions: int | None = None


class Tree(BaseModel):
    children: list["Tree"]


async def offer(wire, server, model, *schemas) -> dict:
    server.answer(wire.reply("Fine"))
    await ask(model, tools=[ToolSpec(f"t{n}", "", schema) for n, schema in enumerate(schemas)])
    return wire.tools(server.last)


async def test_an_output_schema_is_enforced_in_the_providers_strict_subset(wire, server, model):
    schema = Home.model_json_schema()
    untouched = copy.deepcopy(schema)
    server.answer(wire.reply("{}"))
    await ask(model, tools=(), output_schema=schema)
    sent = wire.enforced(server.last)
    assert list(sent["properties"]) == ["pets", "minimum", "definitions"]
    assert sent["required"] == (["pets"] if wire is MESSAGES else list(sent["properties"]))
    cat, dog = sent["properties"]["pets"]["items"]["anyOf"]
    assert [node["additionalProperties"] for node in (sent, cat, dog)] == [False] * 3
    lives = cat["properties"]["lives"]
    assert "maximum" not in lives and '"maximum": 9' in lives["description"]
    assert schema == untouched


@pytest.mark.parametrize("kind", [Tree, dict[str, int], dict, Any, list, tuple[int, str]], ids=str)
async def test_an_output_that_cannot_be_strict_is_not_enforced(wire, server, model, kind):
    server.answer(wire.reply("{}"))
    await ask(model, tools=(), output_schema=create_model("Answer", value=kind).model_json_schema())
    assert wire.enforced(server.last) is None


async def test_an_output_schema_that_the_provider_refuses_is_not_enforced(wire, server, model):
    server.answer(Status(400, {"error": {"message": "Schema is too complex"}}), wire.reply("{}"))
    response = await ask(model, tools=(), output_schema=Home.model_json_schema())
    assert response.blocks[0].text == "{}"
    assert wire.enforced(server.last) is None


async def test_typed_output_never_forces_or_prevents_a_tool_call(wire, server, model):
    server.answer(wire.reply("{}"))
    await ask(model, output_schema=Home.model_json_schema())
    assert "tool_choice" not in server.last
    assert (wire.enforced(server.last) is None) == (wire is CHAT)


async def test_shared_definitions_are_written_out_where_they_are_used(wire, server, model):
    place = {"type": "object", "properties": {"city": {"type": "string"}}}
    trip = {
        "from": {"$ref": "#/definitions/a~1b", "description": "Start"},
        "to": {"$ref": "#/definitions/a~1b"},
    }
    schema = {"$ref": "#/$defs/Trip", "$defs": {"Trip": {"properties": trip}}, "definitions": {"a/b": place}}
    assert (await offer(wire, server, model, schema))["t0"] == {
        "type": "object",
        "properties": {"from": place | {"description": "Start"}, "to": place},
    }


async def test_a_recursive_tool_keeps_its_references_only_where_they_are_understood(wire, server, model):
    schema = create_model("Arguments", tree=Tree).model_json_schema()
    sent = (await offer(wire, server, model, schema))["t0"]
    assert "$ref" not in json.dumps(sent) if wire is CHAT else sent == schema


async def test_definitions_that_double_at_every_level_do_not_explode(server):
    levels = {
        f"d{n}": {"properties": {side: {"$ref": f"#/$defs/d{n + 1}"} for side in "ab"}} for n in range(40)
    }
    await offer(CHAT, server, model_for(CHAT, server), {"$ref": "#/$defs/d0", "$defs": levels | {"d40": {}}})
    assert len(server.requests[0].raw) < 100_000


async def test_the_root_of_a_tools_schema_is_always_one_object(wire, server, model):
    union = {
        "oneOf": [{"properties": {key: {"type": "string"}}, "required": [key]} for key in ("id", "email")]
    }
    assert await offer(wire, server, model, {}, union) == {
        "t0": {"type": "object", "properties": {}},
        "t1": {"type": "object", "properties": {"id": {"type": "string"}, "email": {"type": "string"}}},
    }


async def test_a_broken_schema_is_reported_and_does_not_take_the_other_tools_down(
    wire, server, model, caplog
):
    dangling = {"type": "object", "properties": {"x": {"$ref": "#/$defs/Gone"}}}
    tools = await offer(wire, server, model, {"type": "array"}, dangling, WEATHER.schema)
    assert tools == {"t1": {"type": "object", "properties": {"x": {}}}, "t2": WEATHER.schema}
    assert "t0 is not offered" in caplog.text and "t1 refers to #/$defs/Gone" in caplog.text


async def test_a_tool_whose_name_the_wire_forbids_is_called_by_its_own_name(wire, server, model):
    tools = [ToolSpec(name, "", {}) for name in ("files.read", "files/read", "x" * 100)]
    server.answer(wire.reply("Fine"))
    await ask(model, tools=tools)
    names = list(wire.tools(server.last))
    assert all(map(NAME.fullmatch, names))
    server.answer(wire.reply("", *(Call(name, "{}", f"c{n}") for n, name in enumerate(names))))
    assert [call.name for call in (await ask(model, tools=tools)).blocks] == [tool.name for tool in tools]


def nodes(value):
    if isinstance(value, dict):
        yield value
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from nodes(child)


class Box(BaseModel):
    größe: tuple[int, str]
    next_page: str = Field("", alias="$next[page]")
    inside: list["Box"] = []


async def test_tuples_and_names_that_providers_refuse_work_in_both_directions(wire, server, model):
    got = []

    @tool(effect="read")
    async def pack(point: tuple[float, float], 箱: Box) -> str:
        got.append((point, 箱))
        return "Packed."

    def judge(body):
        schema = wire.tools(body)["pack"]
        names = {
            child.get("description", "").rpartition("Stands for ")[2].rstrip("."): name
            for node in nodes(schema)
            for name, child in node.get("properties", {}).items()
        }
        size = names["größe"]
        box = {size: [1, "m"], names["$next[page]"]: "2", "inside": [{size: [2, "cm"]}]}
        call = Call("pack", json.dumps({"point": [1.5, 2], names["箱"]: box}))
        return wire.reply("Done.") if got else wire.reply("", call)

    server.judge = judge
    async with perdure.connect("memory://", agents=[Agent("a", model=model, tools=[pack])]) as rt:
        await rt.run("a", "Go", thread="t")
        [call] = (await rt.history("a", "t"))[1].calls
    assert got == [((1.5, 2), Box(größe=(1, "m"), inside=[Box(größe=(2, "cm"))], **{"$next[page]": "2"}))]
    assert call.arguments["箱"]["größe"] == [1, "m"]
    for node in nodes(wire.tools(server.last)):
        names = [*node.get("properties", ()), *node.get("required", ())]
        assert all(re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII) for name in names)
        assert "prefixItems" not in node
        assert node.get("type") != "array" or isinstance(node["items"], dict)
    thread = json.dumps(server.last.get("messages") or server.last["input"], ensure_ascii=False)
    assert "gr__e_" in thread and "größe" not in thread


async def test_every_array_has_one_schema_for_its_items(server):
    number, text = {"type": "number"}, {"type": "string"}
    arrays = {
        "bare": {"type": ["array", "null"]},
        "old": {"type": "array", "items": [number, text], "additionalItems": False},
        "rest": {"type": "array", "prefixItems": [number], "items": text},
    }
    sent = (await offer(CHAT, server, model_for(CHAT, server), {"properties": arrays}))["t0"]["properties"]
    assert [each["items"] for each in sent.values()] == [{}, *[{"anyOf": [number, text]}] * 2]
    assert sent["old"]["maxItems"] == 2
    assert json.dumps([number, text]) in sent["old"]["description"]
