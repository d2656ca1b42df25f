"""The MinHash signature of each text, which near-dedup starts from."""

import numpy as np
import pyarrow as pa

from quintain.engine.udf import Udf, udf

SHINGLE_WORDS = 5
# At this size, a pair with a similarity of 0.55 passes for 0.75 about once in a million times.
SIGNATURE_SIZE = 128
SIGNATURE = pa.list_(pa.uint32(), SIGNATURE_SIZE)


def sign(texts: pa.Array) -> pa.Array:
    from quintain.columns.kernels.minhash import minhash
    from quintain.columns.kernels.shingles import shingles

    values = minhash(shingles(texts, SHINGLE_WORDS), SIGNATURE_SIZE)
    mask = texts.is_null() if texts.null_count else None
    return pa.FixedSizeListArray.from_arrays(values.ravel(), type=SIGNATURE, mask=mask)


def as_matrix(signatures: pa.ChunkedArray) -> np.ndarray:
    """`[rows, SIGNATURE_SIZE]`, from signatures without nulls."""
    return signatures.combine_chunks().flatten().to_numpy().reshape(-1, SIGNATURE_SIZE)


def signature(text_column: str, prefix: str) -> Udf:
    return udf(SIGNATURE, name=f"{prefix}minhash", inputs=[text_column], version=1)(sign)
