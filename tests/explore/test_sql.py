import csv
import io
import json

import lance
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import quintain as qt
from tests.support import append, cli, read, states

HOSTILE = ["=1+1", " @SUM(A1)", "-2", "\x1b[2Jwiped\x9b0m", "a;=B1", '[red]x[/red] "q"\nnext', None]


def test_a_query_groups_joins_and_reads_the_past(table):
    query = "SELECT n % 2 AS odd, count(*) AS rows, sum(n) AS total FROM corpus GROUP BY 1 ORDER BY 1"
    before = {"odd": [0, 1], "rows": [20, 20], "total": [380, 400]}
    lance.dataset(table).tags.create("first", 1)
    append(table, 40, 41)
    assert qt.sql(table, query, version=1).to_pydict() == qt.sql(table, query, version="first").to_pydict() == before
    assert qt.sql(table, query)["rows"].to_pylist() == [21, 20]
    assert cli("sql", table, query, "--version", 1).split() == [
        "odd",
        "rows",
        "total",
        "0",
        "20",
        "380",
        "1",
        "20",
        "400",
    ]
    assert qt.sql(table, "SELECT a.id FROM corpus a JOIN corpus b ON a.n = 9 * b.n + 40")["id"].to_pylist() == ["r40"]
    assert qt.sql(table, "SELECT md5(id) AS m FROM corpus WHERE n < 0").schema == pa.schema({"m": pa.string()})


def test_only_the_columns_that_a_query_needs_are_read(table, tmp_path, capsys):
    qt.derive(table, "twice", "2 * n", workers=0)
    append(table, 40, 41)
    for file in tmp_path.glob("t.lance/data/*.q1.lance"):
        file.unlink()
    assert qt.sql(table, "SELECT max(n) FROM corpus")[0].to_pylist() == [40]
    with pytest.raises(OSError, match="ot found"):
        qt.sql(table, "SELECT max(twice) FROM corpus")
    assert 'column "twice" is incomplete or stale' in capsys.readouterr().err


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("SELECT txet FROM corpus", 'no column "txet". Did you mean "text"'),
        ("SELECT corpus.txet FROM corpus", 'no column "txet". Did you mean "text"'),
        ("SELECT * FROM t", "the table is called corpus"),
        ("SELEC 1", "Expected: an SQL statement"),
        ("SELECT 1 / n FROM corpus", "Divide by zero"),
        ("DELETE FROM corpus", "not supported"),
    ],
)
def test_a_mistake_is_named(table, query, message):
    with pytest.raises(qt.QuintainError, match=message) as raised:
        qt.sql(table, query)
    assert ".rs" not in str(raised.value)


def test_documents_stay_text_in_every_format(tmp_path):
    numbers = [-1.5, float("nan"), *[None] * 5]
    rows = pa.table({"=name\x1b": HOSTILE, "x": numbers, "nested": [[b"\xff"]] * 7})
    lance.write_dataset(rows, table := tmp_path / "t")
    printed = {
        format: cli("sql", table, "SELECT * FROM corpus", "--format", format) for format in ("table", "csv", "jsonl")
    }
    assert not {"\x1b", "\x9b"} & set("".join(printed.values()))
    assert "[red]x[/red]" in printed["table"]
    cells = list(csv.reader(io.StringIO(printed["csv"])))
    assert [row[0] for row in cells] == [
        "'=name\\x1b",
        "'=1+1",
        "' @SUM(A1)",
        "'-2",
        "\\x1b[2Jwiped\\x9b0m",
        *HOSTILE[4:6],
        "",
    ]
    assert cells[1][1:] == ["-1.5", '["/w=="]']
    lines = [json.loads(line) for line in printed["jsonl"].splitlines()]
    assert [(line["=name\x1b"], line["x"]) for line in lines] == list(zip(HOSTILE, [-1.5, *[None] * 6], strict=True))
    cli("sql", table, "SELECT * FROM corpus", "-o", out := tmp_path / "a.parquet")
    with pytest.raises(qt.QuintainError, match="Divide by zero"):
        cli("sql", table, "SELECT 1 / (cardinality(nested) - 1) FROM corpus", "-o", out)
    assert pq.read_table(out).drop_columns("x").to_pylist() == rows.drop_columns("x").to_pylist()


def test_a_derived_column_is_made_like_any_other(table):
    expression = 'CASE WHEN n % 2 = 0 THEN md5(id) WHEN n < 5 THEN upper("text") END -- a comment'
    assert qt.derive(table, "label", expression, workers=0).rows == 40
    assert read(table, "label") == qt.sql(table, f"SELECT {expression}\nFROM corpus")[0].to_pylist()
    qt.derive(table, "labelled", "label IS NOT NULL", workers=0)
    append(table, 40, 45)
    assert states(table) == {"label": "incomplete", "labelled": "incomplete"}
    assert qt.status(table)["columns"][-1]["remedy"].endswith(f"quintain derive {table} labelled 'label IS NOT NULL'")
    assert qt.derive(table, "label", expression, workers=0).rows == 5
    qt.derive(table, "labelled", "label IS NOT NULL", workers=0)
    cli("derive", table, "label", "n + 0.5", "--workers", 0)
    assert read(table, "label")[:2] == [0.5, 1.5]
    assert states(table) == {"label": "complete", "labelled": "stale"}


@pytest.mark.parametrize(
    ("name", "expression", "message"),
    [
        ("x", "count(n)", "its own row"),
        ("x", "n > (SELECT avg(n) FROM corpus)", "its own row"),
        ("x", "random()", "reads no column"),
        ("x", "length(txt)", 'Did you mean "text"'),
        ("x", "100 / (n - 17)", "(?s)'r17'.*Divide by zero"),
        ("text", "upper(text)", 'already has a column "text"'),
    ],
)
def test_a_derivation_that_cannot_work_is_refused(table, name, expression, message):
    with pytest.raises(qt.QuintainError, match=message):
        qt.derive(table, name, expression, workers=0)
    assert lance.dataset(table).version == 1
