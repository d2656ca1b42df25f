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
# The peer's rows a read, and reads in flight.
PEER_SETTINGS = ((2048, 4), (2048, 16))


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


def peer(uri: str, rows: int, in_flight: int) -> Iterator[int]:
    os.environ["LANCEDB_PERM_BUILDER_MEMORY_LIMIT"] = "2000000000"  # by default it cannot shuffle 6 M rows
    import lancedb
    from lancedb.streaming import StreamingDataset

    yield 0
    folder, _, name = uri.removesuffix(".lance").rpartition("/")
    packing = {"pack_sequences": SEQ_LEN, "eos_id": 50256, "pad_id": 50257, "blocks_per_epoch": 500_000}
    settings = {"num_splits": 1, "read_batch_size": rows, "io_queue_depth": in_flight, "transform_parallelism": 1}
    for _ in StreamingDataset(lancedb.connect(folder).open_table(name), columns=["input_ids"], **packing, **settings):
        yield SEQ_LEN


def read(uri: str, *settings: str) -> None:
    """Prints the seconds to the first batch, and tokens a second: ours from the start, the peer's from that batch."""
    batches = peer(uri, *map(int, settings)) if settings else ours(uri)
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
        if tokens >= STREAMED or (settings and time.perf_counter() - began > first + PEER_SECONDS):
            break
    print("RESULT", first, tokens / (time.perf_counter() - began - first * bool(settings)), flush=True)
    os._exit(0)  # without waiting for what was read ahead


def reading(*arguments: object) -> list[float]:
    return [float(word) for word in python("-m", __name__, *arguments).output.split("RESULT")[1].split()[:2]]


def run(corpus: Path, scratch: Path) -> None:
    with Servers(scratch) as servers:
        servers.start_s3()
        for length in (1000, 100):
            os.environ.update(servers.variables)
            make_table(uri := f"s3://{BUCKET}/{length}.lance", length)
            with Proxy(delay=0.1) as proxy:
                os.environ["AWS_ENDPOINT_URL"] = proxy.endpoint
                first, rate = reading(uri)
                figure(f"documents of {length} tokens: the first batch", f"{first:.0f} s")
                against("the first 200 M tokens, that wait included", rate / 1e6, " M tokens/s", least=2)
                warm = (proxy.requests - proxy.marked) / (STREAMED / 2e6)
                against("requests a million tokens, in the second 100 M", warm, "", most=300)
                best = max(reading(uri, *settings)[1] for settings in PEER_SETTINGS)
                figure("StreamingDataset at its best, and Stream to that", f"{best / 1e6:.2f} M, {rate / best:.1f}x")


if __name__ == "__main__":
    read(*sys.argv[1:])
