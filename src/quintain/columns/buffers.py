"""Views Arrow text as NumPy arrays, without a copy."""

import numpy as np
import pyarrow as pa


def text_buffers(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Returns offsets and UTF-8 bytes, such that text i is `data[offsets[i]:offsets[i + 1]]`. A null is empty."""
    if texts.null_count:
        texts = texts.fill_null("")  # Arrow allows any bytes under a null
    _, offsets, data = texts.buffers()
    width = np.int64 if pa.types.is_large_string(texts.type) else np.int32
    bounds = np.frombuffer(offsets, width, len(texts) + 1, texts.offset * width().itemsize).astype(np.int64)
    # Always read-only, or numba would compile each kernel a second time.
    return bounds - bounds[0], np.frombuffer(memoryview(data or b"").toreadonly(), np.uint8)[bounds[0] : bounds[-1]]
