import itertools
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from quintain.engine.fingerprint import differences, ingredients
from quintain.engine.loading import load_udfs

HELPERS = """
LIMIT = 3
UNUSED = 1
def shorten(text):
    return text[:LIMIT]
"""
LATE = "def extra(): return 0"
UDFS = '''
import dataclasses, enum, functools, re, threading
import numpy as np, pyarrow as pa, quintain as qt
import helpers

STOP = {"the", "a", "of", "and"}
PATTERN = re.compile("[a-z]+")
WEIGHTS = np.array([1.0, 2.0])
LOCK = threading.Lock()
UNRELATED = 5
_model = None

class Mode(enum.Enum):
    FAST = 1

@dataclasses.dataclass
class Rule:
    least: int = 2
    def passes(self, word):
        return len(word) >= self.least

RULE = Rule(4)

@functools.lru_cache(maxsize=9)
def depth(n):
    return 0 if n < 1 else 1 + depth(n - 1)

def adder(amount):
    return lambda n: n + amount

add = adder(10)

@qt.udf(pa.int32())
def score(text: str, *, bonus=1) -> int:
    """Counts words."""
    global _model
    from late import extra
    if _model is None:
        _model = object()
    with LOCK:
        words = [w for w in PATTERN.findall(helpers.shorten(text)) if w not in STOP and RULE.passes(w)]
    return add(depth(len(words))) * int(WEIGHTS[0]) + bonus + Mode.FAST.value + extra() + (text in {"p", "q", "r"})
'''
folders = itertools.count()


def write(tmp_path, old="", new=""):
    (folder := tmp_path / f"place{next(folders)}").mkdir()
    assert old in UDFS + HELPERS + LATE
    for name, text in {"udfs": UDFS, "helpers": HELPERS, "late": LATE}.items():
        (folder / f"{name}.py").write_text(text.replace(old, new))
    return folder / "udfs.py"


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(old="", new=""):
        path = write(tmp_path, old, new)
        monkeypatch.syspath_prepend(path.parent)
        forget()
        return load_udfs([path])[0]

    def forget():
        for name in ("helpers", "late"):
            sys.modules.pop(name, None)

    yield load
    forget()


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("+ bonus", "- bonus", "code"),
        ("bonus=1", "bonus=2", "parameter bonus"),
        ("pa.int32()", "pa.int64()", "type"),
        ("text: str,", "text: str | None,", "inputs"),
        ('"of", ', "", "constant STOP"),
        ("[a-z]+", "[a-y]+", "constant PATTERN"),
        ("2.0]", "2.5]", "constant WEIGHTS"),
        ("Rule(4)", "Rule(5)", "constant RULE"),
        (">= self", "> self", "helper Rule|helper passes"),
        ("FAST = 1", "FAST = 2", "helper Mode"),
        ("1 + depth", "2 + depth", "helper depth"),
        ("adder(10)", "adder(11)", "constant amount"),
        ("LIMIT = 3", "LIMIT = 4", "constant LIMIT"),
        ("text[:LIMIT]", "text[LIMIT:]", "helper shorten"),
        ("extra(): return 0", "extra(): return 1", "helper extra"),
    ],
)
def test_a_change_that_can_alter_values_is_seen_and_named(load, old, new, reason):
    before = ingredients(load())
    after = ingredients(load(old, new))
    assert before != after
    assert any(each in differences(before, after) for each in reason.split("|"))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("    with LOCK:", "    # A comment.\n\n    with (LOCK):  # and another"),
        ("Counts words.", "Scores."),
        ("import helpers\n", "\n\n\nimport helpers\n"),
        ("UNRELATED = 5", "UNRELATED = 6"),
        ("UNUSED = 1", "UNUSED = 2"),
        ("-> int", "-> float"),
        ('"the", "a"', '"a", "the"'),
        ("pa.int32()", "pa.int32(), num_cpus=2, batch_size=5"),
    ],
)
def test_comments_paths_and_what_it_does_not_reach_are_ignored(load, old, new):
    assert ingredients(load()) == ingredients(load(old, new))


def test_calling_it_does_not_change_it(load):
    udf = load()
    before = ingredients(udf)
    assert udf("some text") == 12
    assert ingredients(udf) == before


def test_a_version_stands_in_for_the_code_but_not_for_parameters(load):
    def pinned(version, old="", new=""):
        udf = load(old, new)
        return replace(udf, version=version)

    assert ingredients(pinned("1")) == ingredients(pinned("1", "+ bonus", "- bonus"))
    assert ingredients(pinned("1")) != ingredients(pinned("2"))
    assert ingredients(pinned("1")) != ingredients(pinned("1").bind(bonus=7))


def test_the_code_that_runs_counts_even_if_its_file_was_edited_since(load):
    udf, edited = load(), ingredients(load("+ bonus", "- bonus"))
    with open(udf.function.__code__.co_filename, "w") as file:
        file.write(UDFS.replace("+ bonus", "- bonus"))
    assert ingredients(udf)["code"] != edited["code"]


def test_code_without_a_file_is_fingerprinted_too():
    def typed(body):
        exec(f"import pyarrow as pa, quintain as qt\n@qt.udf(pa.int8())\ndef f(n):\n    {body}", scope := {})
        return ingredients(scope["f"])

    assert typed("return n + 1") == typed("# why\n    return n+1") != typed("return n + 2")


def test_it_is_the_same_in_every_process_and_release(tmp_path):
    """A different value here means that every user's columns would be computed again."""
    code = (
        "import sys; from quintain.engine import fingerprint, loading; from quintain.table.provenance import digest;"
        "print(digest(fingerprint.ingredients(loading.load_udfs([sys.argv[1]])[0])))"
    )
    for seed in ("1", "2"):
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        printed = subprocess.check_output([sys.executable, "-c", code, write(tmp_path)], env=environment, text=True)
        assert printed.strip() == "8e131df6d2eaaf49baf09d46e8b18254"
