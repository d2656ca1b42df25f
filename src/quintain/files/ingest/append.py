"""Commits staged fragments: settles the table's columns, converts what does not fit, and adds the ledger."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from quintain import commands
from quintain.engine.executors.executor import Executor
from quintain.errors import QuintainError
from quintain.files.formats import lance_table, warc
from quintain.files.ingest import classes, ledger, media
from quintain.files.ingest.finalize import FinalizeStage, Placed, Widened
from quintain.files.ingest.ledger import Entry
from quintain.files.ingest.staging import DataFile, ReadStage, Staged
from quintain.files.ingest.text_names import require_one_name
from quintain.files.inputs.class_labels import Classes, Media
from quintain.files.inputs.column_mapping import SOURCE_FILE, likely_text, text_names
from quintain.files.inputs.listing import format_of
from quintain.files.inputs.options import Options
from quintain.files.inputs.schemas import SchemaConflict, SchemaUnion, require_within_limits
from quintain.progress import counted, say
from quintain.table import roles
from quintain.table.provenance import digest
from quintain.table.revision import Revision
from quintain.table.snapshot import Snapshot, deletions, open_if_there, paths_by_field

# Looking for repeated ids holds them all in memory.
_MOST_IDS_CHECKED = 10_000_000
# Of files without a text, this many are looked at, and this many ids of each.
_IDS_COMPARED = 1000


def append(
    stage: ReadStage,
    base: Snapshot | None,
    placed: list[Placed],
    read: list[Staged],
    entries: dict[str, Entry],
    formats: dict[str, str],
    executor: Executor,
    checkpoints: set[str],
) -> int | None:
    """Returns the new version, or None if another writer committed first.

    `read` has what the tasks found, and `formats` the format of each source that adds rows, by its URI. The paths of
    the second pass's checkpoints go into `checkpoints`.
    """
    if base:
        _require_documents(base, placed, stage.options, formats)
    with_text = {name: uri for staged in reversed(read) for name, uri in staged.with_text.items()}
    require_one_name(base, with_text, _without_text(read, formats))
    schema = (union := _settle(base, placed)).schema
    class_names = classes.settle(base, _classes_by_file(read, formats, stage.options), union)
    if base:
        _require_declared_types(base, union, formats, stage.options)
    revision = Revision(stage.uri, base, stage.file_version)
    old = {field.name: field for field in base.schema} if base else {}
    widened = [field.name for field in schema if field.name in old and old[field.name].type != field.type]
    is_crawl = not {"warc", "wet"}.isdisjoint(formats.values()) and stage.options.keeps(warc.TRUNCATED)
    flags = {flag for uri, format in formats.items() if format == "lance" for flag in lance_table.flags_of(uri)}
    flags.update([warc.TRUNCATED] if is_crawl else [])
    for field in schema:
        if field.name not in old or field.name in widened:
            is_flag = field.name in flags and field.type == pa.bool_()
            revision.new_column(roles.given(field, "flag") if is_flag else field)
    if is_crawl and base and warc.TRUNCATED in old and roles.of(base, warc.TRUNCATED) != "flag":
        _make_flag(revision, base, schema.field(warc.TRUNCATED))
    placed = [replace(each, widened=tuple(widened)) for each in placed]
    to_finalize = [each for each in placed if each.to_rewrite(schema)]
    old_fragments = [
        Widened(each.id, digest(deletions(each), paths_by_field(each)), each.physical_rows, widened)
        for each in (base.fragments if base and widened else [])
    ]
    finalize = FinalizeStage(stage.uri, base.version if base else None, stage.folder, stage.file_version, schema)
    done = finalize.run_all([*to_finalize, *old_fragments], executor, "ingest, second pass", announce=False)
    checkpoints.update(each.path for each in done)
    files = (DataFile(**each.result) for each in done)
    rewritten = {id(each): next(files) for each in to_finalize}
    for item, file in zip(old_fragments, files, strict=True):
        revision.attach(revision.fragment(item.fragment), file.path, file.size, item.columns)
    names = {name.lower(): name for name in schema.names}
    for each in placed:
        fragment, to_rewrite, staged = revision.add_fragment(each.rows), each.to_rewrite(schema), each.fragment
        for file, keys in staged.files:
            stored = [staged.union.columns[key] if names[key] in to_rewrite else names[key] for key in keys]
            revision.attach(fragment, file.path, file.size, stored)
        if to_rewrite:
            revision.attach(fragment, rewritten[id(each)].path, rewritten[id(each)].size, to_rewrite)
    revision.set_metadata(ledger.METADATA_KEY, ledger.save(stage.store, entries))
    # An empty record replaces that of columns which have been dropped, so that it cannot pass for a new column's.
    stored_keys = base.dataset.schema_metadata if base else {}
    if class_names or classes.METADATA_KEY in stored_keys:
        revision.set_metadata(classes.METADATA_KEY, classes.as_metadata(class_names))
    if (media_columns := _media(base, read, formats, stage.options)) or media.METADATA_KEY in stored_keys:
        revision.set_metadata(media.METADATA_KEY, media.as_metadata(media_columns))
    if (version := revision.commit("quintain: ingest")) is not None:
        for note in union.notes.values():
            say(note)
        for column in widened:
            say(f'Column "{column}" is now {schema.field(column).type}, to hold the new rows too.')
        _report_text(schema, placed)
    return version


def _make_flag(revision: Revision, base: Snapshot, column: pa.Field) -> None:
    """Gives the role to a column that came with other rows, such as those of an exported crawl."""
    if base.field(column.name).type != pa.bool_() or column.type != pa.bool_():
        if pa.types.is_null(base.field(column.name).type):
            return
        raise QuintainError(
            f'{base.name} has a column "{column.name}" of another kind, and a crawl needs that name for the flag on '
            "its truncated pages. Nothing was added. Name the other columns with --columns, to leave such pages out."
        )
    revision.restamp(roles.given(column, "flag"))


def _without_text(read: list[Staged], formats: dict[str, str]) -> dict[str, list[str]]:
    """Joins what the tasks found in the pieces of each file."""
    columns: dict[str, list[str]] = {}
    for staged in read:
        for uri, names in staged.without_text.items():
            if uri in formats:
                columns[uri] = list(dict.fromkeys([*columns.get(uri, ()), *names]))
    return columns


def _classes_by_file(read: list[Staged], formats: dict[str, str], options: Options) -> dict[str, Classes]:
    by_file = {uri: found for staged in read for uri, found in staged.classes.items() if uri in formats}
    for uri in formats:
        if formats[uri] == "lance" and (source := open_if_there(uri)):
            recorded = classes.recorded(source)
            by_file[uri] = {path: names for path, names in recorded.items() if options.keeps(path.partition(".")[0])}
    return by_file


def _media(base: Snapshot | None, read: list[Staged], formats: dict[str, str], options: Options) -> Media:
    """Returns the media columns that the table will have. What it knows already stands."""
    found = {path: feature for staged in read for path, feature in staged.media.items()}
    for uri in formats:
        if formats[uri] == "lance" and (source := open_if_there(uri)):
            recorded = media.recorded(source)
            found |= {path: feature for path, feature in recorded.items() if options.keeps(path.partition(".")[0])}
    return found | (media.recorded(base) if base else {})


def _require_documents(base: Snapshot, placed: list[Placed], options: Options, formats: dict[str, str]) -> None:
    """Refuses rows that have no text and an id that the table knows: they are about its documents, and not new ones."""
    names, by_file = {*text_names(options), "html"}, {str(each): each.fragment for each in reversed(placed)}
    if "id" not in base.schema.names or names.isdisjoint(map(str.lower, base.schema.names)):
        return
    without = {
        uri: each
        for uri, each in by_file.items()
        if "id" in each.union.columns and names.isdisjoint(each.union.columns)
    }
    firsts = {
        uri: base.store.session.open_reader(f"data/{each.file.path}", ["id"]).read_all().to_table()[0][:_IDS_COMPARED]
        for uri, each in list(without.items())[:_IDS_COMPARED]
        if not pa.types.is_nested(each.union.columns["id"].type) and not pa.types.is_nested(base.field("id").type)
    }
    ids = pa.chunked_array(
        [chunk for each in firsts.values() for chunk in each.cast(pa.string()).chunks], pa.string()
    ).drop_null()
    for batch in base.dataset.to_batches(["id"], batch_size=1 << 20) if len(ids) else ():
        if len(known := ids.filter(pc.is_in(ids, batch[0].cast(pa.string())))):
            uri = next(uri for uri, each in firsts.items() if known[0].as_py() in each.cast(pa.string()).to_pylist())
            flags = {
                name: value
                for name, value in options.given(formats[uri]).items()
                if name not in ("text_column", "id_column", "where")
            }
            flags["format"] = None if formats[uri] in (format_of(uri)[0], "lance") else formats[uri]
            raise QuintainError(
                f"{uri} has no text, and {base.name} already has its ids, such as {known[0].as_py()!r}. Nothing was "
                f"added. To add its columns to those rows, run: {commands.shell('attach', base.name, uri, **flags)}"
            )


def _settle(base: Snapshot | None, placed: list[Placed]) -> SchemaUnion:
    """Returns the columns that the table will have."""
    union = SchemaUnion.of(base.schema, f"the table {base.name}") if base else SchemaUnion()
    if not base and not all("id" in each.fragment.union.columns for each in placed):
        union.add(SchemaUnion.of(pa.schema({"id": pa.null()}), ""))  # to stand first
    try:
        for each in placed:
            union.add(each.fragment.union)
            if each.fragment.lacks_ids:
                union.add(SchemaUnion.of(pa.schema({"id": pa.string()}), f"the ids made for {each}"))
        require_within_limits(union.schema)
    except SchemaConflict as error:
        raise QuintainError(f"The files do not fit together: {error}. Nothing was added.") from None
    if not base:
        union.columns[SOURCE_FILE] = union.columns.pop(SOURCE_FILE)  # to stand last
        return union
    for field in base.schema:
        have = [each for each in placed if field.name.lower() in each.fragment.union.columns]
        if have and field.name in base.provenance and not base.provenance[field.name].keeps_without:
            raise QuintainError(
                f'{have[0]} has a column "{field.name}", which Quintain computes in {base.name}. Leave it '
                "out with --columns."
            )
        if not field.nullable and field.name != "id" and len(have) < len(placed):
            raise QuintainError(
                f'Column "{field.name}" of {base.name} allows no nulls, and some files lack it. Make it '
                f"nullable with Lance's alter_columns."
            )
    return union


def _require_declared_types(base: Snapshot, union: SchemaUnion, formats: dict[str, str], options: Options) -> None:
    """Cells of CSV are text only for want of a type, which is no reason to turn a column of numbers into text."""
    for name in options.types.keys() & union.notes.keys():
        if options.types[name] != str(union.columns[name].type):
            raise QuintainError(
                f'Column "{union.columns[name].name}" is already text in {base.name}, so it cannot become '
                f"{options.types[name]}. Leave it out of --types, or ingest into a new table. Nothing was added."
            )
    if {"csv", "tsv"}.isdisjoint(formats.values()):
        return
    for field in base.schema:
        name = field.name.lower()
        if name in union.notes and name not in ("id", *options.types) and union.columns[name].type != field.type:
            own = f"{commands.flags(types={field.name: str(field.type)})} to convert the new cells, or "
            raise QuintainError(
                f'Column "{field.name}" of {base.name} holds {field.type}, and cells of CSV and TSV are text. Pass '
                f"{own * (not pa.types.is_nested(field.type))}{commands.flags(types={field.name: 'string'})} to turn "
                "the whole column into text. Nothing was added."
            )


def _report_text(schema: pa.Schema, placed: list[Placed]) -> None:
    without = [each for each in placed if "text" not in each.fragment.union.columns]
    if without and "html" in without[0].fragment.union.columns:
        say("The pages have no text yet: `quintain extract` makes it from their HTML.")
    elif "text" not in schema.names:
        if likely := likely_text(schema.names):
            say(f'There is no "text" column. Give later commands {commands.flags(text_column=likely[0])}.')
    elif (kind := schema.field("text").type) not in (pa.string(), pa.large_string(), pa.null()):
        say(f'Column "text" holds {kind}, not text. Check that the rows are the documents that you meant.')
    elif without:
        say(f'{without[0]} has no "text" column, so its rows have a null text. --text-column names another.')


def report_ids(table: Snapshot) -> None:
    if table.dataset.count_rows() > _MOST_IDS_CHECKED:
        say(f"With over {_MOST_IDS_CHECKED:,} rows, the table was not checked for repeated ids.")
        return
    ids = table.dataset.to_table(["id"])["id"].drop_null()
    if pa.types.is_nested(ids.type):
        return
    counts = pc.value_counts(ids)
    if len(counts) < len(ids):
        first = counts.field("values").filter(pc.greater(counts.field("counts"), 1))[0].as_py()
        say(f"Repeated ids: {counted(len(ids) - len(counts), 'row')} with the id of an earlier one, such as {first!r}.")
