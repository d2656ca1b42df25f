"""The MinHash signature of each text, which near-dedup starts from."""

import numpy as np
import pyarrow as pa

from quintain.columns.chat.text_input import TextInput
from quintain.engine.udfs.udf import Udf, udf

SHINGLE_WORDS = 5
# At this size, a pair with a similarity of 0.55 passes for 0.75 about once in a million times.
SIGNATURE_SIZE = 128
SIGNATURE = pa.list_(pa.uint32(), SIGNATURE_SIZE)
# A signature knows a shingle by 32 bits, which some of a million short texts share by chance. So two texts with at
# most this many shingles are also compared by their 64-bit hashes.
FEW_SHINGLES = 16


def sign(texts: pa.Array) -> pa.Array:
    from quintain.columns.hashes.minhash import minhash
    from quintain.columns.hashes.shingles import shingles

    values = minhash(shingles(texts, SHINGLE_WORDS), SIGNATURE_SIZE)
    mask = texts.is_null() if texts.null_count else None
    return pa.FixedSizeListArray.from_arrays(values.ravel(), type=SIGNATURE, mask=mask)


def as_matrix(signatures: pa.ChunkedArray) -> np.ndarray:
    """`[rows, values]`, from lists of one size without nulls."""
    return signatures.combine_chunks().flatten().to_numpy().reshape(-1, signatures.type.list_size)


def few_shingles(texts: pa.Array) -> np.ndarray:
    """`[texts, FEW_SHINGLES]`: each text's different shingles in 64 bits and then 0s, or all 0s if it has more."""
    from quintain.columns.hashes.shingles import shingles

    found = shingles(texts, SHINGLE_WORDS)
    owners = np.repeat(np.arange(len(texts)), np.diff(found.bounds))
    order = np.lexsort((found.hashes, owners))
    hashes, owners, first = found.hashes[order], owners[order], np.ones(len(order), bool)
    first[1:] = (hashes[1:] != hashes[:-1]) | (owners[1:] != owners[:-1])
    hashes, owners = hashes[first], owners[first]
    places, few = np.arange(len(owners)) - np.searchsorted(owners, owners), np.bincount(owners)[owners] <= FEW_SHINGLES
    matrix = np.zeros((len(texts), FEW_SHINGLES), np.uint64)
    matrix[owners[few], places[few]] = hashes[few]
    return matrix


def signature(text: TextInput, prefix: str) -> Udf:
    declared = udf(SIGNATURE, name=f"{prefix}minhash", inputs=text.columns[:1], version=1)(sign)
    return declared.reading(text.columns, text.said)
