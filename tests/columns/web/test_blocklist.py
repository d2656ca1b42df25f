import gzip

import lance
import pyarrow as pa
import pytest

import quintain as qt
from tests.support import cli, read, states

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
