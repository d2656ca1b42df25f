"""One rank's stream from S3 through a proxy that adds 100 ms to each request, beside lancedb's `StreamingDataset`."""

import os
import socket
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa

from benchmarks.measure import against, figure, python
from infra.local_cluster import BUCKET, Servers
from tests.s3_proxy import Proxy

FRAGMENTS, FRAGMENT_TOKENS, STREAMED, PEER_SECONDS, SEQ_LEN = 2000, 300_000, 200_000_000, 40, 1024


def make_table(uri: str, length: int) -> None:
    random, rows = np.random.default_rng(0), FRAGMENT_TOKENS // length
    lengths = random.integers(length // 2, 3 * length // 2 + 1, rows, np.int32)
    ids = random.integers(0, 50_000, lengths.sum(), np.int32)
    batch = pa.record_batch(
        {
            "input_ids": pa.ListArray.from_arrays(np.append(0, lengths.cumsum()).astype(np.int32), ids),
            "n_tokens": lengths,
        }
    )
    lance.write_dataset((batch for _ in range(FRAGMENTS)), uri, batch.schema, max_rows_per_file=rows)


def ours(uri: str) -> Iterator[int]:
    from quintain import Stream

    yield 0
    for batch in Stream(uri, seq_len=SEQ_LEN, batch_size=512, world_size=8, steps=10**6, eos_id=50256):
        yield batch["input_ids"].numel()


def peer(uri: str, **settings: int) -> Iterator[int]:
    import lancedb
    from lancedb.streaming import StreamingDataset

    yield 0
    folder, _, name = uri.removesuffix(".lance").rpartition("/")
    packing = {"pack_sequences": SEQ_LEN, "eos_id": 50256, "pad_id": 50257, "blocks_per_epoch": 500_000}
    for _ in StreamingDataset(lancedb.connect(folder).open_table(name), columns=["input_ids"], **packing, **settings):
        yield SEQ_LEN


READERS = {
    "Stream": ours,
    "StreamingDataset": lambda uri: peer(
        uri, num_splits=1, read_batch_size=2048, io_queue_depth=4, transform_parallelism=1
    ),
}


def read(name: str, uri: str) -> None:
    """Prints the seconds to the first batch, and tokens a second from the start. Halfway, it tells the proxy."""
    batches = READERS[name](uri)
    next(batches)  # imports
    began, first, tokens = time.perf_counter(), 0.0, 0
    for count in batches:
        first = first or time.perf_counter() - began
        if tokens < STREAMED // 2 <= tokens + count:
            with socket.create_connection(
                ("127.0.0.1", int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2]))
            ) as proxy:
                proxy.sendall(b"MARK\r\n\r\n")
        tokens += count
        if tokens >= STREAMED or (name != "Stream" and time.perf_counter() - began > first + PEER_SECONDS):
            break
    print(first, tokens / (time.perf_counter() - began), flush=True)
    os._exit(0)  # without waiting for what was read ahead


def run(corpus: Path, scratch: Path) -> None:
    with Servers(scratch) as servers:
        servers.start_s3()
        for length in (1000, 100):
            os.environ.update(servers.variables)
            make_table(uri := f"s3://{BUCKET}/{length}.lance", length)
            with Proxy(delay=0.1) as proxy:
                os.environ["AWS_ENDPOINT_URL"], rates = proxy.endpoint, {}
                for name in READERS:
                    first, rates[name] = map(float, python("-m", __name__, name, uri).output.split()[-2:])
                    figure(
                        f"documents of {length}: {name}",
                        f"{rates[name] / 1e6:.2f} M tokens/s, the first after {first:.0f} s",
                    )
                    if name == "Stream":
                        against("over its first 200 M tokens", rates[name] / 1e6, " M tokens/s", least=2)
                        warm = (proxy.requests - proxy.marked) / (STREAMED / 2e6)
                        against("requests a million tokens, in the second 100 M", warm, "", most=300)
                figure("Stream to StreamingDataset", f"{rates['Stream'] / rates['StreamingDataset']:.1f}x")


if __name__ == "__main__":
    read(*sys.argv[1:])
