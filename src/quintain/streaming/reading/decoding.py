"""Decodes a stored image, without torch."""

import io
from typing import Any

import numpy as np
from PIL import Image, ImageOps

MAX_PIXELS = 80_000_000
# Pillow knows others, some of which it reads by running a program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


def decode(data: bytes, size: int) -> np.ndarray:
    """Decodes an image and stretches it to uint8 `[size, size, 3]`."""
    return np.asarray(upright(data, size).resize((size, size), Image.Resampling.BICUBIC, reducing_gap=3))


def upright(data: bytes, size: int) -> Image.Image:
    """Decodes an image to RGB, as a viewer shows it on white. It may be shrunk, though not below `size`."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except Image.UnidentifiedImageError:
        raise ValueError(f"it is none of {', '.join(_FORMATS)}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ValueError(f"it is over the limit of {MAX_PIXELS:,} pixels") from None
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"at {image.width:,} x {image.height:,} it is over the limit of {MAX_PIXELS:,} pixels")
    image.draft(None, (2 * size, 2 * size))  # a large JPEG decodes far quicker to a fraction of its size
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def bytes_of(image: Any) -> bytes:
    """Accepts plain bytes, or the struct of bytes and a path that Hugging Face's `datasets` stores."""
    if not isinstance(data := image.get("bytes") if isinstance(image, dict) else image, bytes):
        raise ValueError("one has no bytes in the table")
    return data
