"""Programs that were written against a release still find every name, argument and flag."""

import json
import tarfile

import pytest

from tests.releases.archives import FOLDER
from tests.releases.surface import surface

# Defaults that have changed, and still do what they did wherever that was right.
NEW_DEFAULTS = {(name, "True"): "None" for name in ("quotes", "--quotes", "--no-quotes")}


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.tar.xz")), ids=lambda path: path.name)
def test_every_released_name_argument_and_flag_is_still_there(path):
    with tarfile.open(path) as archive:
        then, now = json.load(archive.extractfile("./surface.json")), surface()
    assert set(then["names"]) <= set(now["names"])
    for name, fields in then["results"].items():
        assert now["results"][name][: len(fields)] == fields
    for call, arguments in then["arguments"].items():
        for name, argument in arguments.items():
            default = NEW_DEFAULTS.get((name, argument["default"]), argument["default"])
            assert now["arguments"][call][name] == {**argument, "default": default}, (call, name)
        added = [each for name, each in now["arguments"][call].items() if name not in arguments]
        assert "required" not in [each["default"] for each in added], call
