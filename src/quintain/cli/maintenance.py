"""The commands that inspect and maintain a table."""

import json
from typing import Annotated

from typer import Argument, Option, Typer

import quintain
from quintain.cli.options import Address, Table, Workers
from quintain.cli.output import show, show_status, show_table
from quintain.progress import counted, scaled

app = Typer()


@app.command()
def status(table: Table, as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False) -> None:
    """Show what made each column, whether it is complete, its size, and unfinished backfills."""
    found = quintain.status(table)
    print(json.dumps(found, indent=2)) if as_json else show_status(found)


@app.command()
def versions(table: Table) -> None:
    """List the table's versions, with what made each and the tags that pin it."""
    from quintain.table.history import versions

    show_table(
        ["version", "time", "rows", "change", "tags"],
        (
            [str(v.number), f"{v.time:%Y-%m-%d %H:%M:%S}", f"{v.rows:,}", v.change, ", ".join(v.tags)]
            for v in versions(table)
        ),
    )


@app.command()
def drop(
    table: Table,
    columns: Annotated[list[str], Argument(metavar="COLUMN...")],
    unfinished: Annotated[bool, Option("--unfinished", help="Only discard their unfinished backfills.")] = False,
) -> None:
    """Drop columns, and their unfinished backfills. Older versions keep them until `reclaim`."""
    from quintain.engine.maintenance.drop import drop

    version = drop(table, columns, unfinished)
    show(f"Dropped {'the checkpoints of ' if unfinished else ''}{', '.join(columns)}. Now at version {version}.")


@app.command()
def compact(table: Table, workers: Workers = None, address: Address = None) -> None:
    """Merge small fragments and remove deleted rows. Columns that are current stay current."""
    from quintain.engine.maintenance.compaction import compact

    done = compact(table, workers=workers, address=address)
    show(
        f"{counted(done.fragments_before, 'fragment')} before, {done.fragments_after:,} now, at version {done.version}."
    )


@app.command()
def reclaim(
    table: Table,
    older_than: Annotated[float, Option(metavar="DAYS", help="Keep what was current more recently than this.")] = 7,
    dry_run: Annotated[bool, Option("--dry-run", help="List what would be removed.")] = False,
) -> None:
    """Delete old versions and files that nothing needs. Keeps checkpoints and pinned versions."""
    from quintain.engine.maintenance.reclaim import reclaim

    done = reclaim(table, older_than, dry_run)
    what = f"{counted(done.versions, 'version')} and {counted(done.files, 'file')}, {scaled(done.bytes, 'B')}"
    show(f"{'Would remove' if dry_run else 'Removed'} {what}.")
    if done.pinned:
        show(f"Kept because they are pinned: {', '.join(done.pinned)}.")
