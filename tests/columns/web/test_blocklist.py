import gzip

import lance
import pyarrow as pa
import pytest

import quintain as qt
from tests.support import cli, data_files, read, states

LIST = """\ufeff# a comment
bad.com
WWW.Upper.org
www.gov.uk
b\xfccher.example
xn--e1afmkfd.xn--p1ai
0.0.0.0 hosts.net # as in a hosts file
||adblock.net^
*.star.net
10.1.2.3
https://www.mixed.com/Forum/
mixed.com/forum/deep
mixed.com/page.php?id=7
mixed.com/caf%C3%A9
not a domain
"""
CASES = {
    "http://bad.com": ("bad.com", "bad.com"),
    "HTTPS://user:pw@A.B.BAD.com.:8443/x": ("bad.com", "bad.com"),
    "http://bad%2Ecom\\@good.com/": ("bad.com", "bad.com"),
    "http://\uff42\uff41\uff44\u3002com/": ("bad.com", "bad.com"),
    "bad.com:80/x": ("bad.com", "bad.com"),
    "http://notbad.com/bad.com": ("notbad.com", None),
    "http://bad.com@good.co.uk/": ("good.co.uk", None),
    "http://bad.com.good.org/": ("good.org", None),
    "http://upper.org/": ("upper.org", "WWW.Upper.org"),
    "http://www.gov.uk/": ("www.gov.uk", "www.gov.uk"),
    "http://hmrc.gov.uk/": ("hmrc.gov.uk", None),
    "http://www.xn--bcher-kva.example/": ("xn--bcher-kva.example", "b\xfccher.example"),
    "http://\u041f\u0420\u0418\u041c\u0415\u0420.\u0440\u0444/": ("xn--e1afmkfd.xn--p1ai", "xn--e1afmkfd.xn--p1ai"),
    "http://hosts.net/": ("hosts.net", "hosts.net"),
    "http://a.adblock.net/": ("adblock.net", "adblock.net"),
    "http://a.star.net/": ("star.net", "star.net"),
    "http://10.1.2.3:81/": ("10.1.2.3", "10.1.2.3"),
    "http://[::1]/": ("[::1]", None),
    "http://mixed.com/": ("mixed.com", None),
    "http://mixed.com:80/FORUM": ("mixed.com", "https://www.mixed.com/Forum/"),
    "http://www2.mixed.com/forum/deep/er?x#y": ("mixed.com", "mixed.com/forum/deep"),
    "http://mixed.com/forums": ("mixed.com", None),
    "http://mixed.com/page.php?id=7&p=2": ("mixed.com", "mixed.com/page.php?id=7"),
    "http://mixed.com/page.php?id=70": ("mixed.com", None),
    "http://mixed.com/caf\xe9": ("mixed.com", "mixed.com/caf%C3%A9"),
    "http://me.blogspot.com/": ("me.blogspot.com", None),
    "": (None, None),
    None: (None, None),
}


@pytest.fixture
def table(tmp_path):
    lance.write_dataset(pa.table({"id": range(len(CASES)), "url": list(CASES)}), tmp_path / "t")
    return tmp_path / "t"


def test_no_spelling_slips_and_nothing_else_is_caught(table, tmp_path, capsys):
    (tmp_path / "list").write_text(LIST, newline="\r\n")
    done = qt.blocklist(table, tmp_path / "list")
    assert dict(zip(CASES, zip(read(table, "domain"), read(table, "blocked_by"), strict=True), strict=True)) == CASES
    assert read(table, "is_blocked") == [by is not None for _, by in CASES.values()]
    assert done.flagged == sum(read(table, "is_blocked")) and "'not a domain'" in capsys.readouterr().err


def test_a_folder_like_ut1s_is_read_and_a_changed_list_leaves_the_domains(table, tmp_path):
    (folder := tmp_path / "ut1/adult").mkdir(parents=True)
    (folder / "domains.gz").write_bytes(gzip.compress(b"bad.com\n"))
    (folder / "urls").write_text("mixed.com/forum\n")
    (folder / "usage").write_text("com\n")
    cli("blocklist", table)
    qt.derive(table, "size", "length(domain)")
    assert "Flagged 7 blocked pages" in cli("blocklist", table, folder.parent)
    (folder / "urls").write_text("")
    assert qt.blocklist(table, folder).flagged == 5 and set(states(table).values()) == {"complete"}
    lance.write_dataset(pa.table({"id": [99], "url": ["x"]}), table, mode="append")
    assert "drop" not in cli("status", table)


@pytest.mark.parametrize(
    ("content", "message"), [(b"# nothing\n", "no domain and no URL"), (b"ut1/\0\0\0", "unpack it")]
)
def test_a_file_that_is_no_list_is_refused(content, message, table, tmp_path):
    (tmp_path / "list").write_bytes(content)
    with pytest.raises(qt.QuintainError, match=message):
        qt.blocklist(table, tmp_path / "list")


def sites(path, *names):
    rows = pa.table({"url": [f"http://{name}.com/x/1" for name in names]})
    lance.write_dataset(rows, path, mode="append" if path.exists() else "create")
    return path


@pytest.fixture
def lists(tmp_path):
    (tmp_path / "a").write_text("a.com/x\nboth.com\n")
    (tmp_path / "b").write_text("b.com\nWWW.Both.com\n")
    return tmp_path / "a", tmp_path / "b"


def test_lists_add_up_unless_they_are_replaced(tmp_path, lists):
    table = sites(tmp_path / "t", "a", "b", "c")
    for each_list in lists:
        qt.blocklist(table, each_list, workers=0)
    qt.blocklist(table, workers=0)
    assert read(table, "is_blocked") == [True, True, False]
    assert all(repr(str(place)) in qt.recipe(table) for place in lists)
    qt.blocklist(table, lists[1], replace=True, workers=0)
    qt.refresh(sites(table, "a"), workers=0)
    assert read(table, "is_blocked") == [False, True, False, False]


def test_the_order_of_the_lists_changes_nothing(tmp_path, lists):
    table, other = sites(tmp_path / "t", "a", "b", "both"), sites(tmp_path / "other", "a", "b", "both")
    version = qt.blocklist(table, lists, workers=0).version
    for again in (lists[::-1], lists[0], lists[1]):
        assert qt.blocklist(table, again, workers=0).version == version
    for each_list in lists[::-1]:
        qt.blocklist(other, each_list, workers=0)
    assert read(other, "blocked_by") == read(table, "blocked_by")


def test_a_list_that_is_gone_goes_on_blocking_also_new_rows(tmp_path, lists):
    qt.blocklist(table := sites(tmp_path / "t", "a", "b"), lists[0], workers=0)
    lists[0].unlink()
    qt.blocklist(table, lists[1], workers=0)
    table = table.rename(tmp_path / "moved")
    qt.refresh(sites(table, "a", "c"), workers=0)
    assert read(table, "blocked_by") == ["a.com/x", "b.com", "a.com/x", None]
    files = data_files(table)
    qt.blocklist(table, lists[1].rename(tmp_path / "b2"), workers=0)
    assert data_files(table) == files
    with pytest.raises(qt.QuintainError, match="no file at"):
        qt.blocklist(table, tmp_path / "mistyped", workers=0)


def test_a_changed_list_counts_as_it_is_now(tmp_path, lists):
    qt.blocklist(table := sites(tmp_path / "t", "a", "b", "c"), lists[0], workers=0)
    lists[0].write_text("c.com\n")
    assert states(table)["is_blocked"] == "stale"
    qt.blocklist(table, lists[1], workers=0)
    assert read(table, "is_blocked") == [False, True, True]
    for each_list in lists:
        each_list.write_text("")
    qt.blocklist(table, lists[1], workers=0)
    assert read(table, "is_blocked") == [False] * 3


def test_another_column_of_urls_does_not_undo_the_flags(tmp_path, lists):
    qt.derive(table := sites(tmp_path / "t", "a"), "link", "upper(url)", workers=0)
    qt.blocklist(table, lists[0], workers=0)
    with pytest.raises(qt.QuintainError, match="--url-column url"):
        qt.blocklist(table, lists[1], url_column="link", workers=0)
