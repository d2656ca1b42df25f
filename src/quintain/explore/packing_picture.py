"""Draws each packing's first blocks side by side."""

import io
import itertools

from PIL import Image, ImageDraw, ImageFont

from quintain.explore.packing import Trial

PADDING = "#c8c8c8"
_TEXT, _WITH_IMAGES, _INK = ("#2b6cb0", "#7fb2e5"), ("#d9680f", "#f6b26b"), "#222222"
_PANEL, _GAP, _ROW, _TOP, _BOTTOM = 256, 24, 14, 84, 56


def draw(trials: list[Trial], seq_len: int) -> bytes:
    """Returns the picture as a PNG."""
    height = _TOP + _ROW * max(len(trial.first_blocks) for trial in trials) + _BOTTOM
    picture = Image.new("RGB", (_GAP + len(trials) * (_PANEL + _GAP), height), "white")
    pen, large, small = ImageDraw.Draw(picture), ImageFont.load_default(26), ImageFont.load_default(20)
    for left, trial in zip(itertools.count(_GAP, _PANEL + _GAP), trials):
        pen.text((left, 16), trial.packing, _INK, large)
        pen.text((left, 50), f"{trial.stats.padding:.2%} padding", _INK, small)
        for top, block in zip(itertools.count(_TOP, _ROW), trial.first_blocks):
            colours = [(_WITH_IMAGES if images else _TEXT)[at % 2] for at, (_, images) in enumerate(block.documents)]
            ends = [0, *itertools.accumulate(length for length, _ in block.documents), block.width]
            edges = [left + round(end * _PANEL / seq_len) for end in ends]
            for colour, (start, stop) in zip([*colours, PADDING], itertools.pairwise(edges), strict=True):
                if stop > start:
                    pen.rectangle((start, top, stop - 1, top + _ROW - 3), colour)
    legend = f"Each row is a block of {seq_len:,} tokens. Blue is a document"
    legend += ", orange one with images," if trials[0].stats.images else ""
    pen.text((_GAP, height - 40), f"{legend} and grey is padding.", _INK, small)
    picture.save(png := io.BytesIO(), "PNG", optimize=True)
    return png.getvalue()
