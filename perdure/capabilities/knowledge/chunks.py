"""Cutting a document into chunks that can be searched and cited."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from perdure.capabilities.knowledge.documents import Line

SIZE = 1000
"""In characters. Small embedding models read about this much."""
MAX_HEADING = 120


@dataclass(frozen=True, slots=True)
class Chunk:
    text: str
    place: str
    """Such as "lines 3-9" or "page 2"."""
    heading: str
    """The headings that it is under, from the outermost."""


def chunks(lines: Iterable[Line]) -> Iterator[Chunk]:
    """None spans two sections or two pages. A long section is cut between paragraphs where it can be."""
    for heading, section in _sections(lines):
        held: list[Line] = []
        size = 0
        for line in (piece for each in section for piece in _pieces(each)):
            while held and size + len(line.text) > SIZE:
                gaps = [at for at, each in enumerate(held) if not each.text and at > len(held) / 3]
                cut = gaps[-1] if gaps else len(held)
                yield from _chunk(held[:cut], heading)
                held = held[cut + 1 :]
                size = sum(len(each.text) + 1 for each in held)
            held.append(line)
            size += len(line.text) + 1
        yield from _chunk(held, heading)


def _sections(lines: Iterable[Line]) -> Iterator[tuple[str, list[Line]]]:
    above: list[Line] = []
    section: list[Line] = []

    def ended(by_level: int = 0) -> tuple[str, list[Line]]:
        # A heading with nothing under it is itself the text, unless a subsection carries it on.
        bare = above and by_level <= above[-1].level and not any(each.text.strip() for each in section)
        heading = " > ".join(" ".join(each.text.split()) for each in above)
        return heading, above[-1:] if bare else section

    for line in lines:
        if line.level and len(line.text) <= MAX_HEADING:
            yield ended(line.level)
            above, section = [*(each for each in above if each.level < line.level), line], []
            continue
        if line.unit == "page" and section and section[-1].number != line.number:
            yield ended()
            section = []
        section.append(line)
    yield ended()


def _pieces(line: Line) -> Iterator[Line]:
    text, start = line.text.rstrip(), 0
    while len(text) - start > SIZE:
        ends = (text.rfind(mark, start + SIZE // 2, start + SIZE) for mark in (". ", "\u3002", " "))
        end = next((each + 1 for each in ends if each >= 0), start + SIZE)
        yield replace(line, text=text[start:end].strip())
        start = end
    yield (
        line
        if text == line.text and not start
        else replace(line, text=text[start:].strip() if start else text)
    )


def _chunk(lines: list[Line], heading: str) -> Iterator[Chunk]:
    if filled := [each for each in lines if each.text]:
        first, last, unit = filled[0].number, filled[-1].number, filled[0].unit
        place = f"{unit} {first}" if first == last else f"{unit}s {first}-{last}"
        yield Chunk("\n".join(each.text for each in lines).strip("\n"), place, heading)
