"""Reads and decodes each step's images in background threads, a few steps ahead."""

import io
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from quintain.errors import QuintainError, cause
from quintain.streaming.batches import Step
from quintain.streaming.supply import Supply
from quintain.streaming.threads import thread_pool
from quintain.table.snapshot import Snapshot
from quintain.table.store import with_retries

MAX_PIXELS = 80_000_000
# Pillow knows others, some of which it reads by running a program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_STEPS_AHEAD = 4


def decode(data: bytes, size: int) -> np.ndarray:
    """An image stretched to uint8 `[size, size, 3]`."""
    return np.asarray(upright(data, size).resize((size, size), Image.Resampling.BICUBIC, reducing_gap=3))


def upright(data: bytes, size: int) -> Image.Image:
    """An image in RGB, as a viewer shows it on white. It may be shrunk, though not below `size`."""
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


def with_images(
    tables: Mapping[Supply, Snapshot], steps: Generator[Step, None, None], size: int
) -> Generator[Step, None, None]:
    """The same steps, with `pixel_values` and `image_rows` in their batches."""
    flying: deque[Future[Step]] = deque()
    with thread_pool(_STEPS_AHEAD, "quintain-stream-images") as threads:
        with closing(steps):
            for step in steps:
                flying.append(threads.submit(_illustrate, tables, step, size))
                if len(flying) > _STEPS_AHEAD:
                    yield flying.popleft().result()
        while flying:
            yield flying.popleft().result()


def _illustrate(tables: Mapping[Supply, Snapshot], step: Step, size: int) -> Step:
    decoded = {
        supply: _read(table, supply, [document for _, own, document in step.illustrated if own is supply], size)
        for supply, table in tables.items()
    }
    images = [(row, image) for row, supply, _ in step.illustrated for image in next(decoded[supply])]
    pixels = np.empty((len(images), 3, size, size), np.float32)
    for out, (_, image) in zip(pixels, images, strict=True):
        np.divide(image.transpose(2, 0, 1), np.float32(255), out=out)
    step.batch["pixel_values"] = torch.from_numpy(pixels)
    step.batch["image_rows"] = torch.tensor([row for row, _ in images], dtype=torch.int64)
    return step


def _read(table: Snapshot, supply: Supply, documents: list[int], size: int) -> Iterator[list[np.ndarray]]:
    origin, found = supply.origin, supply.documents.take(np.array(documents))
    assert origin.images and found.images is not None
    columns = [origin.images]
    cells = with_retries(table.uri, lambda: table.dataset.take(found.positions.tolist(), columns))[0].to_pylist()
    for cell, position, count in zip(cells, found.positions.tolist(), found.images.tolist(), strict=True):
        stored = cell if isinstance(cell, list) else [] if cell is None else [cell]
        try:
            if len(stored) != count:
                raise ValueError(f'it has {len(stored)}, and "{origin.n_images}" says {count}')
            images = [decode(bytes_of(image), size) for image in stored]
        except Exception as error:  # Pillow's decoders raise many kinds
            raise QuintainError(
                f"Cannot read the images of {origin.row(table, position)}: {cause(error)}. Mend that row, or leave "
                "it out with a filter."
            ) from None
        yield images


def bytes_of(image: Any) -> bytes:
    """`datasets` stores an image as its bytes and a path."""
    if not isinstance(data := image.get("bytes") if isinstance(image, dict) else image, bytes):
        raise ValueError("one has no bytes in the table")
    return data
