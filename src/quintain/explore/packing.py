"""`packing`: works out what each packing strategy would pad, cut and drop, from the documents' lengths alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quintain.errors import require_at_least
from quintain.packers.bins import PACKINGS
from quintain.packers.concat import pieces
from quintain.streaming.order import default_lanes
from quintain.streaming.schedule import Position, Schedule, rows_of_a_rank
from quintain.streaming.source import find_origin
from quintain.streaming.stats import Stats, images_in_rows, measure
from quintain.streaming.supply import Layout, Supply
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location

SHOWN_BLOCKS = 32
_SAMPLED_BLOCKS = 100_000


@dataclass(frozen=True)
class Block:
    # Its length, padding included, and each document's number of tokens and of images.
    width: int
    documents: list[tuple[int, int]]


@dataclass(frozen=True)
class Trial:
    packing: str
    too_long: str
    stats: Stats
    # How many more images the busiest rank of a step has than the idlest, on average. None without images.
    image_spread: float | None
    first_blocks: list[Block]


def try_packings(
    table: Location,
    *,
    where: str | None = None,
    column: str = "input_ids",
    seq_len: int = 1024,
    batch_size: int = 8,
    world_size: int | None = None,
    max_images: int | None = None,
    too_long: str | None = None,
    seed: int = 0,
    version: int | None = None,
    only: Sequence[str] = PACKINGS,
) -> list[Trial]:
    """Simulates each packing. By default, conversations that are too long are dropped, and there are up to 8 ranks."""
    require_at_least(1, seq_len=seq_len, batch_size=batch_size, world_size=world_size)
    require_at_least(0, max_images=max_images)
    rows = rows_of_a_rank(batch_size, world_size or int(np.gcd(batch_size, 8)))
    origin = find_origin(Snapshot(table, version), column, where)
    too_long = too_long or ("drop" if origin.is_chat else "split")
    beginning, trials = Position(0, 0, 0, default_lanes(batch_size, True)), []
    for packing in (each for each in only if each != "concat" or not origin.is_chat):
        # Which token ends a document makes no difference to lengths.
        supply = Supply(origin, Layout(packing, seq_len, max_images, too_long, True, seed, None, eos_id=0))
        schedule = Schedule([supply], batch_size)
        stats = measure(schedule, beginning, schedule.steps_in_epoch(beginning))
        spread = _image_spread(schedule, beginning, stats.blocks, rows) if stats.images else None
        trials.append(Trial(packing, too_long, stats, spread, _first_blocks(schedule, beginning)))
    return trials


def _image_spread(schedule: Schedule, beginning: Position, blocks: int, rows: int) -> float:
    count = max(min(blocks, _SAMPLED_BLOCKS) // schedule.batch_size, 1)  # not the last step, which has empty rows
    (steps,) = schedule.walk(beginning, range(count), count)
    return float(np.ptp(images_in_rows(steps).reshape(count, -1, rows).sum(2), axis=1).mean())


def _first_blocks(schedule: Schedule, beginning: Position) -> list[Block]:
    count = min(-(-SHOWN_BLOCKS // schedule.batch_size), schedule.steps_in_epoch(beginning))
    (steps,) = schedule.walk(beginning, range(count), count)
    (part,), images = steps.parts, schedule.supplies[0].documents.images
    blocks = [Block(int(steps.widths[row // schedule.batch_size]), []) for row in part.rows[:SHOWN_BLOCKS]]
    cut = pieces(part.line.bounds, part.starts[:SHOWN_BLOCKS], part.stops[:SHOWN_BLOCKS])
    for block, place, length in zip(*cut, strict=True):
        blocks[block].documents.append((int(length), 0 if images is None else int(images[part.line.documents[place]])))
    return blocks
