"""Reads and decodes each step's images in background threads, a few steps ahead."""

import io
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from quintain.errors import QuintainError, cause
from quintain.streaming.planning.packed_source import PackedSource
from quintain.streaming.reading.batches import LoadedBatch
from quintain.streaming.reading.prefetch import prefetch
from quintain.streaming.reading.reader import Tables
from quintain.table.retries import with_retries
from quintain.table.snapshot import Snapshot

MAX_PIXELS = 80_000_000
# Pillow knows others, some of which it reads by running a program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_STEPS_AHEAD = 4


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


def add_images(
    tables: Tables, batches: Generator[LoadedBatch, None, None], size: int
) -> Generator[LoadedBatch, None, None]:
    """Yields the same batches, with `pixel_values` and `image_rows` added."""
    with closing(batches):
        yield from prefetch(lambda loaded: _with_pixels(tables, loaded, size), batches, _STEPS_AHEAD)


def _with_pixels(tables: Tables, loaded: LoadedBatch, size: int) -> LoadedBatch:
    decoded = {
        source: _read(table, source, [document for _, own, document in loaded.with_images if own is source], size)
        for source, table in tables.items()
    }
    images = [(row, image) for row, source, _ in loaded.with_images for image in next(decoded[source])]
    pixels = np.empty((len(images), 3, size, size), np.float32)
    for out, (_, image) in zip(pixels, images, strict=True):
        np.divide(image.transpose(2, 0, 1), np.float32(255), out=out)
    loaded.batch["pixel_values"] = torch.from_numpy(pixels)
    loaded.batch["image_rows"] = torch.tensor([row for row, _ in images], dtype=torch.int64)
    return loaded


def _read(table: Snapshot, source: PackedSource, documents: list[int], size: int) -> Iterator[list[np.ndarray]]:
    column, found = source.column, source.documents.take(np.array(documents))
    assert column.images and found.images is not None
    positions, names = found.positions.tolist(), [column.images]
    cells = with_retries(table.uri, lambda: table.dataset.take(positions, names))[0].to_pylist()
    for cell, position, count in zip(cells, positions, found.images.tolist(), strict=True):
        stored = cell if isinstance(cell, list) else [] if cell is None else [cell]
        try:
            if len(stored) != count:
                raise ValueError(f'it has {len(stored)}, and "{column.n_images}" says {count}')
            images = [decode(bytes_of(image), size) for image in stored]
        except Exception as error:  # Pillow's decoders raise many kinds
            raise QuintainError(
                f"Cannot read the images of {column.describe_row(table, position)}: {cause(error)}. Fix that row, or "
                "leave it out with a filter."
            ) from None
        yield images


def bytes_of(image: Any) -> bytes:
    """Accepts plain bytes, or the struct of bytes and a path that Hugging Face's `datasets` stores."""
    if not isinstance(data := image.get("bytes") if isinstance(image, dict) else image, bytes):
        raise ValueError("one has no bytes in the table")
    return data
