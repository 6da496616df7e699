"""Any image, made into one that providers take. This decodes pixels, so it must stay off the event loop."""

from io import BytesIO

import PIL.Image
from PIL import ExifTags, ImageOps

from perdure.kernel.core.content import Image, Text

READ = ("JPEG", "PNG", "GIF", "WEBP", "AVIF", "BMP", "TIFF")
"""Pillow knows more formats, but their readers are less tried, and one starts another program."""
SENT = {
    "JPEG": "image/jpeg",
    "MPO": "image/jpeg",  # a phone's JPEG that has a second picture behind it, such as a depth map
    "PNG": "image/png",
    "GIF": "image/gif",
    "WEBP": "image/webp",
}
PLAIN_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")
MAX_PIXELS = 64_000_000
"""A file of a few kilobytes can unpack to gigabytes. This many pixels take 256 MB."""
JPEG_QUALITY = 85


class Unusable(Exception):
    """An attachment cannot be shown. The message says why."""


def fit(data: bytes, max_side: int, max_bytes: int) -> tuple[Image | Text, ...]:
    """The image within these limits, and a note if it was scaled. Empty if the bytes are no known image.

    One that needs no change keeps its bytes. Raises `Unusable`.
    """
    too_large = Unusable(f"it has over {MAX_PIXELS:,} pixels")
    try:
        with PIL.Image.open(BytesIO(data), formats=READ) as image:
            if image.width * image.height > MAX_PIXELS:  # so far only the header has been read
                raise too_large
            return _fitted(image, data, max_side, max_bytes)
    except PIL.UnidentifiedImageError:
        return ()
    except (Unusable, PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise too_large from None
    except Exception:  # each of Pillow's readers has its own errors
        raise Unusable("the image is damaged") from None


def _fitted(image: PIL.Image.Image, data: bytes, max_side: int, max_bytes: int) -> tuple[Image | Text, ...]:
    media_type = SENT.get(image.format or "")
    is_photo = media_type == "image/jpeg"
    is_animated = not is_photo and getattr(image, "is_animated", False)
    image.load()  # which shows whether it is whole
    # Providers ignore this tag, and would see a phone's photo on its side.
    is_turned = image.getexif().get(ExifTags.Base.Orientation) in range(2, 9)
    is_small = max(image.size) <= max_side and len(data) <= max_bytes
    if media_type and is_small and image.mode in PLAIN_MODES and not (is_animated or is_turned):
        return (Image(data, media_type),)

    ImageOps.exif_transpose(image, in_place=True)
    width, height = image.size
    image = _in_plain_colors(image)
    image.thumbnail((max_side, max_side))
    # PNG keeps a screenshot's text sharp.
    encoded = _jpeg(image) if is_photo else _png(image)
    if len(encoded.data) > max_bytes and not is_photo:
        encoded = _jpeg(image)
    while len(encoded.data) > max_bytes:
        side = max(image.size) * 3 // 4
        image.thumbnail((side, side))
        encoded = _jpeg(image)
    if image.size == (width, height):
        return (encoded,)
    # A model that points at things needs this to give the right coordinates.
    return encoded, Text(f"[This image was scaled from {width}x{height} to {image.width}x{image.height}.]")


def _in_plain_colors(image: PIL.Image.Image) -> PIL.Image.Image:
    """The image as RGB or RGBA, without its metadata."""
    if image.mode.startswith("I") or image.mode == "F":
        # A scan's values go far beyond 255, where converting would clip them all to white.
        image = image.convert("F")
        brightest = image.getextrema()[1]
        assert isinstance(brightest, float)
        image = image.point(lambda value: value * (255 / (brightest or 1)))
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image.info.clear()
    return image


def _png(image: PIL.Image.Image) -> Image:
    file = BytesIO()
    image.save(file, "PNG")
    return Image(file.getvalue(), "image/png")


def _jpeg(image: PIL.Image.Image) -> Image:
    if image.mode == "RGBA":
        page = PIL.Image.new("RGB", image.size, "white")
        page.paste(image, mask=image)
        image = page
    file = BytesIO()
    image.save(file, "JPEG", quality=JPEG_QUALITY)
    return Image(file.getvalue(), "image/jpeg")
