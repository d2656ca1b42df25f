"""Fails if a new Lance changes the private API that Quintain uses, or if that use spreads to another module."""

import re
from pathlib import Path

import lance
import pyarrow as pa

import quintain
from quintain.table.lance_internals import join_schema, lance_schema, split_schema
from quintain.table.snapshot import Snapshot


def test_a_schema_survives_being_split_into_columns_and_joined():
    fields = pa.field("a", pa.int32()), pa.field("b", pa.list_(pa.struct({"x": pa.string(), "y": pa.bool_()})))
    metadata, columns = split_schema(lance_schema(*fields))
    assert {name: len(protos) for name, protos in columns.items()} == {"a": 1, "b": 4}
    assert join_schema(metadata, columns).to_pyarrow() == pa.schema(fields)
    assert [(each.name(), each.id()) for each in join_schema(metadata, {"b": columns["b"]}).fields()] == [("b", 1)]


def test_a_field_can_be_given_its_id():
    (field,) = lance_schema(pa.field("a", pa.int32(), metadata={"lance:field_id": "7"})).fields()
    assert field.id() == 7


def test_a_snapshots_files_have_lances_paths_as_plain_strings(table):
    files = [each.files[0] for each in Snapshot(table).fragments]
    assert [file.path for file in files] == [each.data_files()[0].path for each in lance.dataset(table).get_fragments()]
    assert {type(file.path) for file in files} == {str}


def test_private_apis_are_used_in_one_module_each():
    def users(pattern):
        files = Path(quintain.__file__).parent.rglob("*.py")
        return [path.name for path in files if re.search(pattern, path.read_text())]

    assert users(r"\blance\.lance\b|\b(lance|dataset|fragment|LanceSchema)\._[a-z]") == ["lance_internals.py"]
    assert users(r"\bray(\.\w+)*\._[a-z]") == ["ray_internals.py"]
