"""A value comes back exactly as it went in, or is refused by name."""

import hashlib
import json
import math
from collections import OrderedDict, deque
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from ipaddress import IPv4Address
from pathlib import PurePosixPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import AnyUrl, BaseModel, Field, IPvAnyAddress, SecretBytes, SecretStr, field_serializer

from perdure import File, Image, Reasoning, Text, ToolUse, Unstorable
from perdure.agents.values import restore, validate
from perdure.infrastructure.codec import JsonCodec
from perdure.infrastructure.codec.packing import MAX_DEPTH, Mode, packed
from perdure.infrastructure.codec.small_values import ROOM, NotSmall, packed_small
from perdure.kernel.core.content import Origin, ProviderPart
from perdure.kernel.core.usage import Usage

codec = JsonCodec(2**20)
seeded = settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))

PARIS = ZoneInfo("Europe/Paris")
TAGS = ["$", "$int", "$float", "$bytes", "$dict", "$tuple", "$set", "$secret", "$text", "$datetime"]

texts = st.text(st.characters() | st.sampled_from('\0\ud83d\ude00"\\'), max_size=8) | st.sampled_from(TAGS)
zones = st.sampled_from([None, UTC, PARIS, timezone(timedelta(hours=-3, minutes=-30))])
keys = texts | st.none() | st.booleans() | st.integers() | st.binary() | st.dates() | st.uuids()
scalars = st.one_of(keys, st.floats(), st.decimals(), st.datetimes(timezones=zones), st.timedeltas())
values = st.recursive(
    scalars | st.sets(keys, max_size=3) | st.frozensets(keys, max_size=3),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(texts, inner, max_size=3),
        st.dictionaries(keys | st.tuples(keys, keys), inner, max_size=3),
        st.builds(ToolUse, texts, st.dictionaries(texts, inner, max_size=3), texts),
    ),
    max_leaves=12,
)


class Colour(Enum):
    RED = 1


@dataclass(frozen=True)
class Point:
    x: int
    tags: tuple[str, ...] = ()


class Order(BaseModel):
    order_id: int = Field(alias="orderId")
    token: SecretStr
    scan: bytes
    ratio: float
    colour: Colour
    at: Point
    note: str = ""


def round_trip(value):
    return codec.decode(codec.encode(value))


def exactly(value):
    """A form whose equality sees types, the order of keys, NaN and the sign of zero."""
    match value:
        case dict():
            return dict, [(exactly(key), exactly(item)) for key, item in value.items()]
        case list() | tuple():
            return type(value), tuple(map(exactly, value))
        case set() | frozenset():
            return type(value), frozenset(map(exactly, value))
        case ToolUse():
            return ToolUse, exactly([value.name, value.arguments, value.id, value.raw, value.origin])
        case datetime():
            return datetime, value.isoformat(), value.fold, value.tzinfo
        case float() | Decimal():
            return type(value), repr(value)
    return type(value), value


def nested(levels, wrap=lambda inner: [inner]):
    value = 0
    for _ in range(levels):
        value = wrap(value)
    return value


@seeded
@given(values)
def test_any_value_comes_back_exactly(value):
    assert exactly(round_trip(value)) == exactly(value)


@seeded
@given(values)
def test_a_small_value_is_packed_as_any_other_is(value):
    for each in (value, {"usage": Usage(1, 2), "blocks": [Text("hi")]}):
        for mode in (Mode.EVENT, Mode.WHOLE, Mode.FLAT):
            with suppress(NotSmall):
                assert repr(packed_small(each, ROOM, mode is Mode.WHOLE)) == repr(packed(each, "It", mode))


@seeded
@given(values)
def test_what_is_stored_and_what_is_shown_are_strict_json(value):
    data = codec.encode(value)
    assert b"\0" not in data
    json.loads(data.decode("utf-8", "surrogatepass"), parse_constant=pytest.fail)
    shown = codec.plain(value)
    assert json.loads(json.dumps(shown, allow_nan=False, ensure_ascii=False)) == shown


SURVIVORS = {
    "key order": {"b": 1, "a": 2, "": 3},
    "NUL": {"\0": "a\0b"},
    "lone surrogates": ["\ud800", "\udfff", "\ud83d\ude00", "\U0001f600"],
    "non-finite floats": [math.nan, math.inf, -math.inf],
    "like numbers": [1, 1.0, True, 0.0, -0.0, Decimal("1.00"), 5e-324],
    "bytes": [b"", bytes(range(256))],
    "long integers": [10**999, -(10**999), 10**4000 - 1, 10**4000, -(10**10_000)],
    "dicts that look like tags": [{tag: "AA=="} for tag in TAGS],
    "dates and times": [date.min, time(1, 2, 3, 4), time(1, tzinfo=UTC), timedelta.max, UUID(int=1)],
    "an hour that happens twice": [datetime(2025, 10, 26, 2, 30, tzinfo=PARIS, fold=n) for n in (0, 1)],
    "secrets": [SecretStr("hunter2"), SecretBytes(b"\xff")],
    "content blocks": [
        Text("a"),
        Image(b"\x89PNG", "image/png"),
        File(b"", "text/plain", "a.txt"),
        Reasoning("", Origin("provider", {"signature": "s"})),
        ProviderPart(Origin("provider")),
        ToolUse("tool", None, raw="{"),
    ],
    "the deepest list": nested(MAX_DEPTH),
    "deep dicts with mixed keys": nested(MAX_DEPTH, lambda inner: {"a": inner, 1: 2}),
}


@pytest.mark.parametrize("name", SURVIVORS)
def test_an_awkward_value_comes_back_exactly(name):
    assert exactly(round_trip(SURVIVORS[name])) == exactly(SURVIVORS[name])


@pytest.mark.parametrize(
    "value",
    [
        Order(orderId=10**999, token="hunter2", scan=b"\xff", ratio=math.inf, colour=1, at=Point(1, ("\0",))),
        Point(1, ("\ud800",)),
        Colour.RED,
        deque([1]),
        OrderedDict(b=1, a=2),
        PurePosixPath("a/b"),
        Fraction(1, 3),
        1 + 2j,
        IPv4Address("192.0.2.1"),
        AnyUrl("https://example.com/a"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_type_is_restored_from_an_annotation_and_never_stored(value):
    kind = type(value)
    assert kind.__name__.encode() not in codec.encode(value)
    assert type(round_trip(value)) is not kind
    assert exactly(validate(round_trip(value), kind, "The value")) == exactly(value)


def test_unknown_tags_stay_data_and_unknown_fields_are_ignored():
    assert codec.decode(b'{"$class":"os.getcwd"}') == {"$class": "os.getcwd"}
    assert codec.decode(b'{"$text":{"text":"a","added_later":1}}') == Text("a")


def test_the_stored_form_does_not_change():
    value = {"é": [b"\0", (1,), {2: None}, math.nan, date(2025, 1, 2), Text("a")]}
    assert codec.encode(value).decode() == (
        '{"é":[{"$bytes":"AA=="},{"$tuple":[1]},{"$dict":[[2,null]]},{"$float":"nan"},'
        '{"$date":"2025-01-02"},{"$text":{"text":"a"}}]}'
    )


class Box(BaseModel):
    content: Any


class Undumpable(BaseModel):
    x: int = 0

    @field_serializer("x")
    def _refuse(self, x):
        raise RuntimeError("no")


def cycle():
    value = []
    value.append({"again": value})
    return value


REFUSALS = {
    "a value of type object": object(),
    "a value of type function": cycle,
    "a value of type type": Point,
    "a value of type generator": (n for n in ()),
    "a value of type ValueError": ValueError("no"),
    "at ['rows'][1][0]['x'] a value of type range": {"rows": [0, (Point(range(3)),)]},
    "at [7]['content'] a value of type object": {7: Box(content=object())},
    "a cycle": cycle(),
    f"more than {MAX_DEPTH} levels": nested(MAX_DEPTH + 1),
    "a Point as a key": {Point(1): 1},
    "a Point as a key or in a set": {Point(1)},
    "a Colour key that would merge with another": {1: "one", Colour.RED: "red"},
    "key that would merge with another": {1, Colour.RED},
    "a time whose zone": time(1, tzinfo=PARIS),
    "a time whose zone or fold": time(1, fold=1),
    "a Undumpable that pydantic cannot dump": Undumpable(x=1),
}


@pytest.mark.parametrize("why", REFUSALS)
def test_what_would_come_back_altered_is_refused_by_name(why):
    with pytest.raises(Unstorable, match=r"^The result of refund cannot be stored") as refusal:
        codec.encode(REFUSALS[why], "The result of refund")
    assert why in str(refusal.value)
    with pytest.raises(Unstorable):
        codec.flat_digest(REFUSALS[why])
    with pytest.raises(Unstorable):
        codec.stored(REFUSALS[why])


def test_the_size_limit_counts_encoded_bytes_and_names_its_setting():
    assert len(JsonCodec(10).encode("éééé")) == 10
    with pytest.raises(Unstorable, match=r"The input takes 11 bytes, and the limit is 10.*max_value_bytes"):
        JsonCodec(10).encode("ééééa", "The input")


def test_what_is_shown_masks_secrets():
    value = {
        "model": Box(content=SecretStr("hunter2")),
        "key": SecretBytes(b"hunter2"),
        1: bytearray(b"\xff"),
    }
    assert codec.plain(value) == {"model": {"content": "**********"}, "key": "**********", "1": "/w=="}


def test_the_digest_is_the_sha256_of_a_form_that_does_not_change():
    value = {"é": {"c", "a", "b"}, "a": [1.5, b"\0", {2: 0, 1: 0}]}
    form = '{"a": [1.5, {"$bytes": "AA=="}, {"$dict": [[1, 0], [2, 0]]}], "é": {"$set": ["a", "b", "c"]}}'
    assert codec.digest(value) == hashlib.sha256(form.encode()).hexdigest()


@seeded
@given(st.dictionaries(keys, values, max_size=3))
def test_the_digest_ignores_the_order_of_keys_and_survives_storage(value):
    assert codec.digest([value]) == codec.digest([dict(reversed(value.items()))])
    assert codec.digest(value) == codec.digest(round_trip(value))


def test_the_digest_ignores_a_new_field_while_it_is_at_its_default():
    @dataclass
    class LaterPoint:
        x: int
        z: list[int] = field(default_factory=list)

    class LaterBox(Box):
        label: str = ""

    assert codec.digest(Point(1)) == codec.digest(LaterPoint(1)) != codec.digest(LaterPoint(1, [2]))
    assert codec.digest(Box(content=1)) == codec.digest(LaterBox(content=1, label=""))
    assert codec.digest(Box(content=1)) != codec.digest(LaterBox(content=1, label="new"))


def test_the_digest_tells_like_values_apart():
    alike = [1, 1.0, True, "1", b"1", [1], (1,), {1}, [1, 2], [2, 1], {1: 1}, {"1": 1}, None, "null"]
    alike += ["\ud83d\ude00", "\U0001f600", SecretStr("a"), SecretStr("b"), {"$tuple": [1]}]
    assert len(set(map(codec.digest, alike))) == len(alike)


class Tier(Enum):
    GOLD = "gold"


class Member(BaseModel):
    tier: Tier
    points: int = 0
    note: str = Field("", exclude=True)


@dataclass
class Visit:
    member: Member
    rooms: list[int] = field(default_factory=list)


def test_the_digest_of_format_1_is_what_that_release_gave():
    arguments = {"visit": Visit(Member(tier=Tier.GOLD, note="x"))}
    assert codec.flat_digest(arguments) == "c639555c5c59bc3ad122b69cf9fa231ed2e596c97624fbebfce0ff77d32a1f47"


class Tag(str):
    colour: Tier


def test_what_libraries_and_subclasses_add_to_a_value_comes_back():
    tag = Tag("vip")
    tag.colour = Tier.GOLD
    kind = tuple[Tag, deque[int], IPvAnyAddress, BaseModel]
    given = (tag, deque([1], maxlen=3), IPv4Address("10.0.0.1"), Member(tier=Tier.GOLD))
    restored = restore(codec.decode(codec.encode(codec.stored(given))), kind, "It")
    assert restored == given
    assert (restored[0].colour, restored[1].maxlen) == (Tier.GOLD, 3)
