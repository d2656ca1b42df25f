"""Begins an ablation or opens one, and plans the runs of each arm."""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import replace

from quintain.duplicates.copies import find_copies
from quintain.engine.executors.executor import Executor
from quintain.errors import QuintainError, require_choice
from quintain.pipelines.ablation import held_out
from quintain.pipelines.ablation.record import Record, with_columns
from quintain.pipelines.ablation.runs import Run
from quintain.progress import counted, say
from quintain.streaming.stream import passes_over
from quintain.table import filters
from quintain.table.snapshot import Snapshot
from quintain.table.source import Source, as_sources, describe_use
from quintain.table.store import Location, Store, absolute
from quintain.training.evaluation import sets
from quintain.training.execution.loop import Job
from quintain.training.opening import open_run
from quintain.training.runs import exclusions
from quintain.training.runs.data import open_stream, split_filter
from quintain.training.runs.options import TrainOptions
from quintain.training.runs.settings import PRESETS

Arm = str | Source | Sequence[Source] | None
_POINTS_ON_A_CURVE = 5


class Ablation:
    def __init__(self, table: Location, out: Store, options: TrainOptions) -> None:
        self.out, self._name, self._column = out, table, options.data.column or "input_ids"
        self._excluded = f"{out.root}/_quintain/excluded"
        require_choice("model", model := options.run.model or "tiny", PRESETS)
        sizes = {
            name: getattr(options.run, name) or PRESETS[model].get(name) for name in ("steps", "batch_size", "seq_len")
        }
        if not (steps := sizes["steps"]) or (options.run.from_run and not options.run.steps):
            raise QuintainError("All arms must train for the same number of tokens. Pass --steps.")
        given = {"table": absolute(table), **vars(options.data), **vars(options.run), **vars(options.rates)}
        shared = json.loads(
            json.dumps({name: each for name, each in given.items() if each is not None}, default=os.fspath)
        )
        record = Record.load(out, shared)
        self.table = Snapshot(table, record.versions[absolute(table)] if record else options.data.version)
        self._text = held_out.text_behind(self.table, self._column)
        self.table.field("id", "Held-out documents are chosen by it.")
        if not record:
            where = held_out.candidates(self.table, self._column, options.data.validation_where)
            if (share := options.data.validation) is None:
                share = held_out.default_share(self.table, self._column, where, math.prod(map(int, sizes.values())))  # type: ignore[arg-type]
            record = Record(shared, {self.table.uri: self.table.version}, share, where)
        self.record, self.where = record, split_filter(record.validation_where, record.validation, True)
        if not self.table.dataset.count_rows(self.where):
            raise QuintainError("No document would be held out. Raise --validation, or loosen --validation-where.")
        self.texts = [text or "" for text in sets.table_texts(self.table, self._text, self.where)[1]]
        self._options = replace(
            options,
            data=replace(options.data, validation=record.validation, validation_where=record.validation_where),
            loop=replace(options.loop, validate_every=options.loop.validate_every or -(-steps // _POINTS_ON_A_CURVE)),
        )

    def plan(self, name: str, arm: Arm, seeds: range) -> list[Run]:
        """Opens the folders of an arm's runs."""
        own, versions = self._options.data, dict(self.record.arm_versions.get(name, {}))
        arm = Source(self._name, where=arm) if arm is None or isinstance(arm, str) else arm
        sources = [self._pin(each, versions) for each in as_sources([arm] if isinstance(arm, Source) else arm)]
        table: Location | list[Source] = sources
        if isinstance(arm, Source) and absolute(arm.table) == self.table.uri:
            # As in `train`, an arm's filter takes the place of the default one.
            where = filters.all_of([own.where, arm.where]) if own.where and arm.where else own.where or arm.where
            given = {key: value for key in ("repeat", "column", "too_long") if (value := getattr(arm, key)) is not None}
            table, own = self._name, replace(own, where=where, version=sources[0].version, **given)
        elif absolute(sources[0].table) == self.table.uri:
            own = replace(own, version=sources[0].version)
        else:
            raise QuintainError(f"Its first source must be {self.table.name}, whose documents are held out.")
        runs = []
        for seed in seeds:
            options = replace(self._options, data=own, run=replace(self._options.run, seed=seed))
            folder, settings, uses = open_run(
                table, f"{self.out.root}/runs/{name}/seed-{seed}", options, self._excluded
            )
            if name not in self.record.uses or (uses and seed == seeds[0]):
                self.record.uses[name] = uses = uses or passes_over(
                    open_stream(settings, settings.steps), settings.steps
                )
                self.record.arm_versions[name] = versions
                self.record.save(self.out)
                for source, use in zip(settings.sources, uses, strict=True):
                    say(f"{name}: {describe_use(source['table'], source['where'], use.tokens, use.passes)}")
            runs.append(Run(name, seed, Job(folder.uri, settings, options.loop)))
        return runs

    def _pin(self, source: Source, versions: dict[str, int]) -> Source:
        """Gives a source the version that the ablation reads, and lists its table's copies of held-out documents."""
        record, uri, column = self.record, absolute(source.table), source.column or self._column
        table = Snapshot(source.table, record.versions.get(uri, source.version))
        if source.version is not None and Snapshot(uri, source.version).version != table.version:
            raise QuintainError(f"All arms read version {table.version} of {table.name}. Leave out the source's.")
        record.versions[uri] = table.version
        if uri not in versions:
            names = table.latest().schema.names
            wanted = [column, *filters.mentioned(f"{source.where or ''}\n{source.repeat or ''}", names)]
            shared = ["id", self._column, *filters.mentioned(self.where, names)]
            # A version that the user has chosen is read as it is.
            is_chosen = source.version is not None or self._options.data.version is not None
            versions[uri] = (table if is_chosen else with_columns(table, wanted, shared)).version
        if (key := f"{column} of {uri}") not in record.excluded:
            record.save(self.out)
            table, placement = table.at(versions[uri]), self._options.placement
            limit = 0 if placement.workers == 0 else None
            executor = Executor(limit, placement.address, wait=placement.wait, written=(self.out.root,), read=(uri,))
            text, place = held_out.text_behind(table, column), (self.out.root, "_quintain/copies")
            found = find_copies(table, text, self.texts, held_out.SIMILARITY, place, executor)
            exclusions.save(self._excluded, uri, column, table.positions_of(found).tolist())
            record.excluded[key] = len(found)
            held, rows = counted(len(self.texts), "document"), counted(len(found), "row")
            say(f"Holding out {held}. With their copies, that leaves out {rows} of {table.name}.")
        return replace(source, version=versions[uri])
