"""A row is what the user meant: JSON's layouts, partitions, mixed types, headers and quotes."""

import json

import lance
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import quintain as qt
from tests.files.writing import COMPRESSORS, encode, ingested, jsonl, save, stored
from tests.support import cli, read

CHATS = [
    [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}],
    [{"role": "user", "content": "and\n[you]?"}],
]
SHAREGPT = [[{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yo"}]] * 2
TIMED = [[{"at": 1, "content": "long " * 30_000, "role": "caller"}]] * 2


def without_ids(rows):
    return [{name: value for name, value in row.items() if name != "id"} for row in rows]


@pytest.mark.parametrize(
    ("name", "content", "conversations"),
    [
        ("a.jsonl", jsonl(CHATS), CHATS),
        ("a.jsonl", jsonl(CHATS * 50), CHATS * 50),
        ("a.jsonl", jsonl(CHATS[:1]), CHATS[:1]),
        ("a.jsonl", b"\xef\xbb\xbf\r\n" + jsonl(CHATS).replace(b"\n", b"\r\n\r\n"), CHATS),
        ("a.jsonl", jsonl([CHATS[0], {"messages": CHATS[1]}]), CHATS),
        ("a.jsonl", jsonl([{"messages": CHATS[0]}, CHATS[1]]), CHATS),
        ("a.json.gz", COMPRESSORS[".gz"](jsonl(SHAREGPT)), SHAREGPT),
        ("a.json", jsonl(TIMED), TIMED),
        ("a.json", jsonl([[{"role": "user", "text": "a"}]] * 2), [[{"role": "user", "text": "a"}]] * 2),
        ("a.json", jsonl([[{"user": "a", "assistant": "b"}]] * 2), [[{"user": "a", "assistant": "b"}]] * 2),
        ("a.json", json.dumps(CHATS), CHATS),
        ("a.json", json.dumps(CHATS, indent=1), CHATS),
        ("a.json", json.dumps(CHATS[0], indent=1), CHATS[:1]),
        ("a.json", json.dumps({"messages": CHATS[0]}, indent=1), CHATS[:1]),
        ("a.json", json.dumps({"messages": CHATS}), CHATS),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_a_conversation_is_one_row(tmp_path, small_pieces, name, content, conversations):
    assert without_ids(ingested(tmp_path, {name: content})) == [{"messages": each} for each in conversations]


def test_an_array_of_rows_that_only_resemble_messages_stays_a_table(tmp_path):
    for name, row in {"jobs": {"role": "engineer", "content": "x"}, "flat": {"thread": 1, **CHATS[0][0]}}.items():
        assert without_ids(ingested(tmp_path / name, {"a.json": json.dumps([row, row])})) == [row, row]


ROWS = [{"text": "one", "n": 1}, {"text": "twö\n", "n": 2}]
LAYOUTS = {
    **{
        f"{orient} {indent}": pd.DataFrame(ROWS, index=[7, 3]).to_json(orient=orient, indent=indent)
        for orient in ("columns", "index", "split", "records")
        for indent in (0, 2)
    },
    "table": pd.DataFrame(ROWS).to_json(orient="table", index=False),
    "split without index": pd.DataFrame(ROWS).to_json(orient="split", index=False),
    "lists": json.dumps(pd.DataFrame(ROWS).to_dict("list")),
    "wrapped": json.dumps({"version": "1.0", "data": ROWS}, indent=2),
    "wrapped with an id": json.dumps({"id": "set", "data": ROWS}),
    "wrapped by another name": json.dumps({"articles": ROWS}) + "\n\n",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_table_in_any_json_layout_gives_its_rows(tmp_path, small_pieces, layout):
    assert without_ids(ingested(tmp_path, {"a.json": LAYOUTS[layout]})) == ROWS


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_pandas_default_layout_is_read_wherever_the_file_is_cut(tmp_path, small_pieces, name, capsys):
    texts = [f"document {n}" for n in range(500)]
    assert [row["text"] for row in ingested(tmp_path, {name: pd.DataFrame({"text": texts}).to_json()})] == texts
    assert "an object for each column was read as a table" in capsys.readouterr().err


@pytest.mark.parametrize("orient", ["columns", "index", "split"])
def test_row_labels_become_ids(tmp_path, orient):
    content = pd.DataFrame(ROWS, index=["a", "b"]).to_json(orient=orient)
    assert ingested(tmp_path, {"a.json": content}) == [{"id": "a", **ROWS[0]}, {"id": "b", **ROWS[1]}]


def test_lists_of_texts_and_of_values_are_rows_too(tmp_path):
    for place, content in enumerate([json.dumps(["one", "two"], indent=1), pd.Series(["one", "two"]).to_json()]):
        assert [row["text"] for row in ingested(tmp_path / str(place), {"a.json": content})] == ["one", "two"]
    files = {"a.json": pd.DataFrame(ROWS).to_json(orient="values")}
    with pytest.raises(qt.QuintainError, match="--column-names"):
        ingested(tmp_path, files)
    assert without_ids(ingested(tmp_path, files, column_names=["text", "n"])) == ROWS


@pytest.mark.parametrize(
    ("name", "row", "options"),
    [
        ("a.json", {"text": "x", "data": [{"text": "a"}, {"text": "b"}]}, {}),
        ("a.json", {"tags": ["a", "b"], "authors": ["c", "d"]}, {}),
        ("a.json", {"translation": {"en": "a", "de": "b"}}, {}),
        ("a.json", {"texts": [{"user": "a", "assistant": "b"}]}, {}),
        ("a.json", {"paper": "p", "abstract": [{"text": "a"}], "body": [{"text": "b"}, {"text": "c"}]}, {}),
        ("a.json", {"description": "the document", "items": [{"k": 1}, {"k": 2}]}, {}),
        ("a.jsonl", {"text": ["a", "b"]}, {}),
        ("a.json", {"text": ["a", "b"]}, {"format": "jsonl"}),
    ],
)
def test_a_single_document_stays_one_row(tmp_path, name, row, options):
    assert without_ids(ingested(tmp_path, {name: json.dumps(row)}, **options)) == [row]


def test_one_object_without_a_text_says_how_to_read_it_as_a_table(tmp_path, capsys):
    files = {"a.json": json.dumps({"question": ["a", "b"], "answer": ["c", "d"]})}
    assert len(ingested(tmp_path, files)) == 1
    assert "was read as one row" in capsys.readouterr().err
    assert [row["text"] for row in ingested(tmp_path / "table", files, text_column="answer")] == ["c", "d"]


def test_a_layout_that_could_be_rows_or_columns_is_refused_until_the_text_is_named(tmp_path):
    files = {"a.json": json.dumps({"question": {"a": "q1", "b": "q2"}, "answer": {"a": "a1", "b": "a2"}})}
    with pytest.raises(qt.QuintainError, match="by rows or by columns.*--text-column"):  # noqa: RUF043
        ingested(tmp_path, files)
    assert ingested(tmp_path, files, text_column="answer")[1] == {"id": "b", "question": "q2", "text": "a2"}


def test_partition_folders_are_columns_however_the_files_are_named(tmp_path):
    rows = [
        {"text": "a", "lang": "de", "year": 2020, "zip": "007"},
        {"text": "b", "lang": "e/n=é", "year": -5, "zip": "010"},
        {"text": "c", "lang": None, "year": 2021, "zip": "x"},
    ]
    root = tmp_path / "id=7" / "data"
    pq.write_to_dataset(pa.Table.from_pylist(rows), root, partition_cols=["lang", "year", "zip"])
    spellings = [root], [f"{root}/*/*/*/*.parquet"], list(root.iterdir()), list(root.rglob("*.parquet"))
    for place, sources in enumerate(spellings):
        qt.ingest(table := tmp_path / f"t{place}", sources, workers=0)
        assert sorted(without_ids(stored(table)), key=lambda row: row["text"]) == rows
        assert 7 not in read(table, "id")


def test_partitions_serve_any_format_and_a_files_own_column_wins(tmp_path):
    files = {"lang=de/a.csv": "text\nx", "lang=en/a.jsonl": [{"text": "y", "Lang": "en-GB"}], "lang=fr/a.txt": "z"}
    assert [row["lang"] for row in ingested(tmp_path, files)] == ["de", "en-GB", "fr"]


MIXED = [
    ({"id": "a1"}, {"id": 7}, {"id": "a1"}, {"id": "7"}),
    ({"id": 7}, {"id": "a1"}, {"id": "7"}, {"id": "a1"}),
    ({"m": {"v": "x"}}, {"m": {"v": 2.5}}, {"m": {"v": "x"}}, {"m": {"v": "2.5"}}),
    ({"m": {"v": "é"}}, {"m": True}, {"m": '{"v": "é"}'}, {"m": "true"}),
    ({"m": [{"v": [1]}]}, {"m": [{"v": {"a": 1}}]}, {"m": [{"v": "[1]"}]}, {"m": [{"v": '{"a": 1}'}]}),
    ({"m": 10**30}, {"m": 1}, {"m": str(10**30)}, {"m": "1"}),
]


@pytest.mark.parametrize("apart", ["lines", "blocks", "files", "runs"])
@pytest.mark.parametrize("case", MIXED, ids=str)
def test_a_field_of_two_types_is_kept_as_text_with_a_note(tmp_path, small_pieces, capsys, case, apart):
    first, second, *expected = case
    if apart == "runs":
        ingested(tmp_path, {"a.jsonl": [first]})
    filler = [{"text": "filler " * 9}] * 80 * (apart == "blocks")
    files = {"a.jsonl": [first, *filler, second]}
    rows = ingested(tmp_path, {"a.jsonl": [first], "b.jsonl": [second]} if apart in ("files", "runs") else files)
    assert [{name: row[name] for name in first} for row in (rows[0], rows[-1])] == expected
    assert "so it is stored as text" in capsys.readouterr().err


@pytest.mark.parametrize("values", [[-1, 2**64 - 1], [0.5, 2**53 + 1]])
def test_an_integer_is_never_rounded(tmp_path, values):
    assert [row["v"] for row in ingested(tmp_path, {"a.jsonl": [{"v": v} for v in values]})] == list(map(str, values))


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.sampled_from(["x", "é"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner, min_size=1),
    max_leaves=4,
)


@given(st.lists(_JSON, min_size=2, max_size=5))
def test_any_mix_of_json_values_can_be_read_back(tmp_path_factory, values):
    def same(found, value):
        if isinstance(found, str) and not isinstance(value, str):
            found = json.loads(found)
        if isinstance(value, dict):
            return all(same(found.get(key), value.get(key)) for key in "ab")
        if isinstance(value, list):
            return len(found) == len(value) and all(map(same, found, value))
        return (type(found), found) == (type(value), value)

    lines = [{"text": "t", "v": value} for value in values]
    rows = ingested(tmp_path_factory.mktemp("t"), {"a.jsonl": lines[:2], "b.jsonl": lines[2:]})
    assert same([row["v"] for row in rows], values)


def test_half_a_surrogate_pair_becomes_the_replacement_character(tmp_path, capsys):
    lines = rb'{"text": "a\ud83d", "m": {"k\udc00": ["\ud83c\udf89\udc00"]}}' + b"\n" + rb'{"text": "\\ud800"}'
    first, second = ingested(tmp_path, {"a.jsonl": lines})
    assert (first["text"], first["m"], second["text"]) == ("a\ufffd", {"k\ufffd": ["🎉\ufffd"]}, r"\ud800")
    assert "U+FFFD" in capsys.readouterr().err


def test_a_pandas_frame_with_mixed_columns_is_kept_too(tmp_path):
    qt.ingest(tmp_path / "t", pd.DataFrame({"id": ["a1", 7], "text": ["a\ud83d", None], "n": [1, 2]}, dtype=object))
    assert stored(tmp_path / "t") == [{"id": "a1", "text": "a\ufffd", "n": 1}, {"id": "7", "text": None, "n": 2}]


@pytest.mark.parametrize(
    "content", ["1\tgood, fine, nice\n2\tbad\n", "a\tThe best pizza in town\nb\tbad\n", "http://a.b\tx\nu\tbad"]
)
def test_a_file_without_a_header_is_refused_until_its_columns_are_named(tmp_path, content):
    with pytest.raises(qt.QuintainError, match="line 1: this looks like a row.*--column-names"):  # noqa: RUF043
        ingested(tmp_path, {"a.tsv": content})
    cli("ingest", tmp_path / "t", tmp_path / "in", "--column-names", "id,text", "--workers=0")
    assert [list(row.values()) for row in stored(tmp_path / "t")] == [each.split("\t") for each in content.splitlines()]


@pytest.mark.parametrize("header", ["0,1", "Question asked by the user,Answer"])
def test_an_unusual_header_is_still_a_header(tmp_path, header):
    assert list(ingested(tmp_path, {"a.csv": f"{header}\nx,y\n"})[0])[1:] == header.split(",")


def test_a_header_that_names_nothing_known_is_shown(tmp_path, capsys):
    assert len(ingested(tmp_path, {"a.tsv": "pos\tgood\nneg\tbad\n"})) == 1
    assert "first line was read as its header: pos, good. If the file has no header" in capsys.readouterr().err
    assert len(ingested(tmp_path / "one", {"a.tsv": "good, fine\nbad\n"}, column_names=["text"])) == 2


@pytest.mark.parametrize(
    ("content", "message", "enclosed"),
    [
        ('id\ttext\n1\t"Best pizza\n2\tfine\n3\tthe 12"\n', "line 2: a quote joins .* to line 4", 1),
        ('text\tid\n"Best pizza\t1\n\nfine\t2\nthe 12"\t3\n', "line 2: a quote joins", 1),
        ('id\ttext\n1\t"Jaws"\n2\tfine\n3\tthe 12"\n', "line 2: .* on line 4 one is plain text", 3),
    ],
)
def test_tsv_quotes_that_may_be_plain_text_must_be_settled(tmp_path, content, message, enclosed):
    with pytest.raises(qt.QuintainError, match=f"{message}.*--no-quotes.*--quotes"):
        ingested(tmp_path, {"a.tsv": content}, on_error="skip")
    texts = [row["text"] for row in ingested(tmp_path, {}, quotes=False)]
    assert (texts[0][0], texts[1:]) == ('"', ["fine", 'the 12"'])
    assert len(ingested(tmp_path / "enclosed", {"a.tsv": content}, quotes=True)) == enclosed


@pytest.mark.parametrize("content", ['text\n"Best pizza\nfine\nthe 12"\n', 'id\ttext\n1\t"Best\n2\t""\n3\tthe 12"\n'])
def test_a_tsv_whose_quotes_may_well_be_meant_says_when_they_join_rows(tmp_path, capsys, content):
    assert len(ingested(tmp_path, {"a.tsv": content})) == 1
    assert "quotes joined several lines into one row" in capsys.readouterr().err


def test_columns_get_the_types_that_are_given(tmp_path):
    folder = save(tmp_path / "in", {"a.csv": "id,text,Score,ok,day,zip\n1,x, 9.5,true,2020-01-02,007\n2,,NA,,,1\n"})
    cli("ingest", tmp_path / "t", folder, "--types", "id=int,score=float, ok=bool,day=date", "--workers=0")
    assert list(map(str, lance.dataset(tmp_path / "t").schema.types[:5])) == [
        *("int64", "string", "double", "bool", "date32[day]")
    ]
    assert [(row["text"], row["Score"], row["zip"]) for row in stored(tmp_path / "t")] == [
        ("x", 9.5, "007"),
        ("", None, "1"),
    ]


def test_a_field_given_the_type_string_keeps_its_json_as_written(tmp_path):
    values = [{"b": None, "a": {}}, {f"k{n}": n for n in range(3000)}]
    rows = ingested(tmp_path, {"a.jsonl": [{"tools": each} for each in values]}, types={"tools": pa.string()})
    assert [row["tools"] for row in rows] == list(map(json.dumps, values))


@pytest.mark.parametrize(
    ("types", "message"),
    [
        ({"score": "int64"}, r'a.csv: "score" cannot become int64 .*9\.5'),
        ({"scroe": "int64"}, 'Did you mean "score"'),
        ({"score": "number"}, 'Cannot give "score" the type "number"'),
    ],
)
def test_a_type_that_cannot_be_given_is_refused(tmp_path, types, message):
    with pytest.raises(qt.QuintainError, match=message):
        ingested(tmp_path, {"a.csv": "text,score\nx,9.5\n"}, types=types, on_error="skip")


def test_a_csv_never_turns_a_column_of_numbers_into_text_unasked(tmp_path):
    ingested(tmp_path, {"a.parquet": encode([{"text": "x", "score": 9.5}], "parquet")})
    new = save(tmp_path / "new", {"b.csv": "text,score\ny,10\n"})
    with pytest.raises(qt.QuintainError, match="--types score=double to convert the new cells"):
        qt.ingest(tmp_path / "t.lance", new, workers=0)
    qt.ingest(tmp_path / "t.lance", new, types={"score": "double"}, workers=0)
    assert read(tmp_path / "t.lance", "score") == [9.5, 10]


def test_a_type_is_refused_for_a_column_that_the_table_has_as_text(tmp_path):
    ingested(tmp_path, {"a.csv": "text,score\nx,9\n"})
    with pytest.raises(qt.QuintainError, match="already text"):
        qt.ingest(tmp_path / "t.lance", save(tmp_path / "new", {"b.csv": "text,score\ny,10"}), types={"score": "int"})
