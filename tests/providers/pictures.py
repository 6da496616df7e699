"""Real image files."""

import random
from io import BytesIO

import PIL.Image


def saved(image, kind="PNG", **options) -> bytes:
    file = BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def picture(size=(8, 4), color="red", kind="PNG", mode="RGB", **options) -> bytes:
    return saved(PIL.Image.new(mode, size, color), kind, **options)


def noise(side: int, kind="PNG", **options) -> bytes:
    """An image that hardly compresses."""
    return saved(PIL.Image.frombytes("RGB", (side, side), random.randbytes(side * side * 3)), kind, **options)
