"""Random types, each with a way to make its values."""

import dataclasses
import enum
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import count
from pathlib import PurePosixPath
from random import Random
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar, Union
from uuid import UUID, uuid4

import pydantic
from pydantic import BaseModel, Field, PrivateAttr, RootModel, SecretStr, create_model
from typing_extensions import TypedDict

T = TypeVar("T")
_numbers = count()


class Kind(NamedTuple):
    annotation: Any
    make: Callable[[], Any]


class Page(BaseModel, Generic[T]):
    items: list[T]


@dataclasses.dataclass
class Box(Generic[T]):
    content: T


class Size(enum.StrEnum):
    SMALL = "small"
    LARGE = "large"


class Changing(BaseModel):
    """Each validation changes it."""

    amount: Annotated[int, pydantic.AfterValidator(lambda amount: amount * 100)]
    reference: UUID = Field(default_factory=uuid4)
    hidden: int = Field(default=0, exclude=True)
    _validations: int = PrivateAttr(0)

    @pydantic.model_validator(mode="after")
    def _count(self):
        self._validations += 1
        return self

    @pydantic.field_serializer("amount")
    def _as_text(self, amount):
        return f"{amount} cents"

    @pydantic.computed_field
    @property
    def double(self) -> int:
        return self.amount * 2


class Types:
    def __init__(self, seed: int) -> None:
        self.random = Random(seed)

    def any(self, depth: int) -> Kind:
        if not depth:
            return self.leaf()
        builders = [
            self.union,
            self.twins,
            self.container,
            self.model,
            self.dataclass,
            self.generic,
            self.record,
        ]
        return self.random.choice(builders)(depth - 1)

    def leaf(self) -> Kind:
        random = self.random
        return random.choice(
            [
                Kind(int, lambda: random.choice([0, -7, 10**30])),
                Kind(str, lambda: random.choice(["", "5", "a\0b", "small"])),
                Kind(bool, lambda: random.random() < 0.5),
                Kind(float, lambda: random.choice([1.0, -2.5, float("inf")])),
                Kind(bytes, lambda: random.randbytes(3)),
                Kind(Decimal, lambda: Decimal("1.50")),
                Kind(datetime, lambda: datetime(2030, 1, 1, tzinfo=UTC) + timedelta(random.random())),
                Kind(Size, lambda: random.choice(list(Size))),
                Kind(Literal["yes", 3], lambda: random.choice(["yes", 3])),
                Kind(SecretStr, lambda: SecretStr("hunter2")),
                Kind(PurePosixPath, lambda: PurePosixPath("/srv/a")),
                Kind(Changing, lambda: Changing(amount=random.randint(1, 9), hidden=random.randint(0, 2))),
            ]
        )

    def union(self, depth: int) -> Kind:
        members = [self.any(depth), self.any(depth), Kind(None, lambda: None)]
        annotation = Union[tuple(each.annotation for each in members)]  # noqa: UP007
        return Kind(annotation, lambda: self.random.choice(members).make())

    def twins(self, depth: int) -> Kind:
        """Classes that only their names tell apart."""
        field = self.any(depth)
        first, second = (create_model(_name(), note=(field.annotation, ...)) for _ in range(2))
        child = create_model(_name(), __base__=first, more=(int, 1))
        classes = [first, second, child]
        return Kind(first | second, lambda: self.random.choice(classes).model_construct(note=field.make()))

    def container(self, depth: int) -> Kind:
        item, make = self.any(depth)
        return self.random.choice(
            [
                Kind(list[item], lambda: [make() for _ in range(self.random.randint(0, 2))]),
                Kind(dict[Size, item], lambda: {size: make() for size in Size}),
                Kind(tuple[item, int], lambda: (make(), 1)),
            ]
        )

    def model(self, depth: int) -> Kind:
        field = self.any(depth)
        if self.random.random() < 0.3:
            root = type(_name(), (RootModel[field.annotation],), {"__module__": __name__})
            return Kind(root, lambda: root.model_construct(field.make()))
        cls = create_model(
            _name(),
            __base__=Changing,
            inner=(field.annotation, Field(alias="Inner", exclude=self.random.random() < 0.3)),
        )
        return Kind(cls, lambda: cls.model_construct(amount=5, Inner=field.make()))

    def dataclass(self, depth: int) -> Kind:
        field = self.any(depth)

        def add_one(self):
            object.__setattr__(self, "count", self.count + 1)

        cls = dataclasses.make_dataclass(
            _name(),
            [("inner", field.annotation), ("count", int)],
            namespace={"__post_init__": add_one, "__module__": __name__},
            frozen=self.random.random() < 0.5,
            slots=self.random.random() < 0.5,
        )
        return Kind(cls, lambda: cls(field.make(), 0))

    def generic(self, depth: int) -> Kind:
        item, make = self.any(depth)
        if self.random.random() < 0.5:
            return Kind(Box[item], lambda: Box(make()))
        return Kind(Page[item], lambda: Page[item].model_construct(items=[make(), make()]))

    def record(self, depth: int) -> Kind:
        item, make = self.any(depth)
        name = _name()
        if self.random.random() < 0.5:
            return Kind(TypedDict(name, {name: item}), lambda: {name: make()})
        cls = NamedTuple(name, [("inner", item), ("size", Size)])  # noqa: UP014
        return Kind(cls, lambda: cls(make(), Size.SMALL))


def _name() -> str:
    return f"Type{next(_numbers)}"


def exactly(value: Any) -> Any:
    """What must be equal. `==` alone takes 1 for 1.0, and an enum for its value."""
    if isinstance(value, BaseModel):
        return type(value), exactly(vars(value)), value.model_fields_set, value.__pydantic_private__
    if dataclasses.is_dataclass(value):
        return type(value), [exactly(getattr(value, each.name)) for each in dataclasses.fields(value)]
    if isinstance(value, dict):
        return type(value), {exactly(key): exactly(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [exactly(item) for item in value]
    return type(value), value
