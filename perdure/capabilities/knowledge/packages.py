"""An Office file is a zip of XML parts. This lets a reader change some before the converter sees them."""

import io
import posixpath
from xml.etree import ElementTree
from zipfile import ZipFile

from perdure.capabilities.reading import Unreadable

MAX_UNPACKED_BYTES = 256 * 2**20
"""A file is unpacked in memory. Its XML is about ten times the size of its text."""


class Package:
    """Raises `BadZipFile`, or `KeyError` where a part is missing."""

    def __init__(self, data: bytes) -> None:
        with ZipFile(io.BytesIO(data)) as source:
            if sum(each.file_size for each in source.infolist()) > MAX_UNPACKED_BYTES:
                raise Unreadable(f"has over {MAX_UNPACKED_BYTES:,} bytes once unpacked (split it)")
            self.parts = {name: source.read(name) for name in source.namelist()}

    def packed(self) -> bytes:
        packed = io.BytesIO()
        with ZipFile(packed, "w") as target:
            for name, part in self.parts.items():
                target.writestr(name, part)
        return packed.getvalue()

    def links(self, path: str) -> dict[str, str]:
        """The paths of the parts to which one part refers, by the id of the link."""
        folder = posixpath.dirname(path)
        links = ElementTree.fromstring(self.parts.get(_links_of(path), b"<none/>"))
        return {
            link.attrib["Id"]: posixpath.normpath(posixpath.join(folder, link.attrib["Target"])).lstrip("/")
            for link in links
        }

    def unlink(self, path: str) -> None:
        self.parts.pop(_links_of(path), None)

    def listed(self, path: str, tag: str) -> list[tuple[ElementTree.Element, str]]:
        """The entries of a list in one part, such as a workbook's sheets, each with its own part's path."""
        links = self.links(path)
        return [
            (entry, next((links.get(id, "") for name, id in entry.items() if name.endswith("}id")), ""))
            for entry in ElementTree.fromstring(self.parts[path]).iterfind(f"./*/{{*}}{tag}")
        ]


def _links_of(path: str) -> str:
    folder, name = posixpath.split(path)
    return f"{folder}/_rels/{name}.rels"
