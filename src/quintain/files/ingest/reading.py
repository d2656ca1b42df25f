"""The driver's side of reading: hands bundles to workers, or finds their checkpoints, until there is enough."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from quintain.engine.executors.workers import Workers
from quintain.files import formats
from quintain.files.ingest.ledger import Entry
from quintain.files.ingest.select_rows import Selection, take
from quintain.files.ingest.staging import FOLDER, Stage, Staged
from quintain.files.inputs.listing import InputFile
from quintain.files.inputs.options import Options
from quintain.files.inputs.pieces import Bundle, Piece, bundles
from quintain.progress import Progress, counted, say
from quintain.table.store import Store, in_threads

Results = list[tuple[Bundle, Staged]]


def read_sources(
    stage: Stage, sources: list[InputFile], entries: dict[str, Entry], pool: Workers
) -> tuple[Selection, Results]:
    results: Results = []
    limit = stage.limit
    if (selection := take(sources, entries, results, limit)).full:
        return selection, results
    new = [source for source in sources if source.uri not in entries or not entries[source.uri].complete]
    upcoming = bundles(_pieces(new, stage.options))
    store = Store(stage.uri)
    checkpoints = set(store.list(FOLDER))
    with Progress("ingest", sum(source.size for source in new), "B") as progress:
        while not selection.full:
            if not (wave := list(upcoming) if limit is None else _wave(upcoming, results, limit, pool)):
                # A task stopped at the limit, counting on rows of a file that then turned out to be broken.
                stage, results, upcoming = (
                    replace(stage, limit=None),
                    [],
                    bundles(_pieces(new, stage.options)),
                )
                continue
            paths = [stage.checkpoint(bundle) for bundle in wave]
            saved = in_threads(lambda path: Staged.load(store, path) if path in checkpoints else None, paths)
            done = {id(bundle): each for bundle, each in zip(wave, saved, strict=True) if each and stage.can_use(each)}
            if done:
                say(f"Resuming: {len(done):,} of {counted(len(wave), 'task')} checkpointed.")
                progress.advance(sum(bundle.file_bytes for bundle in wave if id(bundle) in done))
            queue = deque(bundle for bundle in wave if id(bundle) not in done)
            for bundle, staged in pool.run(stage, queue):
                done[id(bundle)] = staged
                progress.advance(bundle.file_bytes)
                if staged.error:
                    queue.clear()
            results += [(bundle, done[id(bundle)]) for bundle in wave if id(bundle) in done]
            selection = take(sources, entries, results, limit)
    return selection, results


def _pieces(sources: list[InputFile], options: Options) -> Iterator[Piece]:
    """Looks into a few files at a time, so that a limit spares the rest."""
    for start in range(0, len(sources), 16):
        some = sources[start : start + 16]
        far = any("://" in source.uri for source in some)
        for pieces in (in_threads if far else map)(lambda source: formats.split(source, options), some):
            yield from pieces


def _wave(upcoming: Iterator[Bundle], results: Results, limit: int, pool: Workers) -> list[Bundle]:
    """The next bundles, as many as it should take to reach the limit."""
    have, weight = sum(staged.rows for _, staged in results), sum(bundle.weight for bundle, _ in results)
    wave, expected = [], float(have)
    for bundle in upcoming:
        wave.append(bundle)
        known = sum(piece.rows for piece in bundle.pieces)
        # With nothing to go by, one for each worker.
        expected += known or (bundle.weight * have / weight if have and weight else limit / pool.count())
        if expected >= limit:
            break
    return wave
