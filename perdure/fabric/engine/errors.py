"""Reading exceptions: their causes, and where they were raised."""

import traceback
from collections.abc import Iterator
from pathlib import Path

_PACKAGE = Path(__file__).parents[2]


def chain(error: BaseException) -> Iterator[BaseException]:
    """The error, its causes, and the members of any group among them."""
    seen: set[int] = set()
    stack: list[BaseException | None] = [error]
    while stack:
        if (each := stack.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            yield each
            stack += [each.__context__, each.__cause__]
            if isinstance(each, BaseExceptionGroup):
                stack += each.exceptions[::-1]


def leaves(error: BaseException) -> Iterator[BaseException]:
    """The error itself, or the members of a group and of the groups in it."""
    if isinstance(error, BaseExceptionGroup):
        for each in error.exceptions:
            yield from leaves(each)
    else:
        yield error


def place(error: BaseException, in_users_code: bool = False) -> str:
    """The file, line and function in which the error was raised. A whole traceback could quote secrets."""
    frames = list(traceback.walk_tb(error.__traceback__))
    if in_users_code:
        users = [each for each in frames if _PACKAGE not in Path(each[0].f_code.co_filename).parents]
        frames = users or frames
    if not frames:
        return ""
    frame, line = frames[-1]
    return f"{Path(frame.f_code.co_filename).name}:{line} in {frame.f_code.co_name}"
