"""Looks for a text in every file under a folder, compressed Lance files too."""

import tempfile
from pathlib import Path

from lance.file import LanceFileReader

from quintain.table.store import Store

SECRET = "zebrafish"


def contents(root):
    """Yields each file's path, with all that it holds as text."""
    store = Store(str(root))
    for path in store.list():
        data = store.read(path)
        text = data.decode(errors="replace")
        if data.endswith(b"LANC") and path.endswith(".lance"):
            with tempfile.NamedTemporaryFile() as file:
                Path(file.name).write_bytes(data)
                if (reader := LanceFileReader(file.name)).num_rows():
                    text += str(reader.read_all().to_table().to_pylist())
        yield path, text


def decoded(root):
    return "\n".join(text for _, text in contents(root))


def holding(root, *others):
    """Lists the files that have the secret word in any case, or one of the other strings."""
    return [path for path, text in contents(root) if any(sought in text.lower() for sought in (SECRET, *others))]
