import pytest

from quintain.files import pieces, staging
from quintain.files.formats import columnar, jsonl


@pytest.fixture
def small_pieces(monkeypatch):
    """Cuts files as if a few kB were huge. It holds in this process only."""
    for module in (pieces, staging, columnar, jsonl):
        monkeypatch.setattr(module, "FRAGMENT_BYTES", 2000)
    monkeypatch.setattr(jsonl, "_BLOCK_BYTES", 300)
