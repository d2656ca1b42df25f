"""Plain text and Markdown: one document a file."""

from collections.abc import Iterator

import pyarrow as pa

from quintain.files.inputs.options import MAX_DOCUMENT_BYTES, TOO_LARGE, BadInput, Options
from quintain.files.inputs.pieces import Piece, open_bytes


def read(piece: Piece, options: Options) -> Iterator[pa.Table]:
    data = bytearray()
    with open_bytes(piece.source) as file:
        while chunk := file.read(1 << 18):
            data += chunk
            if len(data) > MAX_DOCUMENT_BYTES:
                raise BadInput(TOO_LARGE)
    try:
        text = data.decode(options.encoding)
    except UnicodeDecodeError as error:
        raise BadInput(options.undecodable, data.count(b"\n", 0, error.start) + 1) from None
    yield pa.table({"text": pa.array([text.removeprefix("\ufeff")], pa.string())})
