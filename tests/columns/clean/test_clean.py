from collections import Counter

import lance
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import quintain as qt
from quintain.columns.clean.clean import _Cleaner
from quintain.columns.clean.lines import C4_NOTICES
from quintain.engine.stages import chunks
from tests.support import cli, read, states

FOOTER = "All rights are reserved by the publisher."


def make(path, texts):
    lance.write_dataset(pa.table({"id": range(len(texts)), "text": texts}), path, max_rows_per_file=32)
    return path


def is_kept(line):
    words, notice = line.split(), any(each in line.lower() for each in ("javascript", *C4_NOTICES))
    return len(words) >= 3 and max(map(len, words)) <= 1000 and not notice


PIECES = ["a", "é", " ", "\t", "\u00a0", "\n", "\r\n", "x" * 500, "é" * 500, "JavaScript", "Privacy Policy", "b c d "]


@given(st.lists(st.none() | st.lists(st.sampled_from(PIECES), max_size=25).map("".join), min_size=2, max_size=8))
def test_the_c4_lines_equal_those_of_a_plain_loop(texts):
    cleaned, removed, *_ = _Cleaner(True, True, True)(pa.array(texts, pa.string())[1:])
    split = [(text or "").split("\n") for text in texts[1:]]
    expected = ["\n".join(filter(is_kept, lines)) for lines in split]
    assert cleaned.to_pylist() == [text and kept for text, kept in zip(texts[1:], expected, strict=True)]
    assert removed.to_pylist() == [sum(bool(line.strip()) and not is_kept(line) for line in lines) for lines in split]


def test_a_script_without_spaces_keeps_its_lines():
    text = "古い橋は修理のために閉鎖されていた。\n" + "川を渡りました。" * 200
    assert _Cleaner(True, True, True)(pa.array([text + "\n次"]))[0].to_pylist() == [text]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("Write to <ann.o'neil+x@mail.uni-köln.de>.", "Write to <email@example.com>."),
        ("'josé@a.org',b@c.co.uk", "'email@example.com',email@example.com"),
        ("连络我a@b.cn谢谢", "连络我email@example.com谢谢"),
        ("From 8.8.8.8:53 and 93.184.216.34.", "From 192.0.2.1:53 and 192.0.2.1."),
        ("服务器8.8.8.8是", "服务器192.0.2.1是"),
        ("IP:2606:4700:4700::1111, [2a00:1450::e]:80", "IP:2001:db8::1, [2001:db8::1]:80"),
        *((same, same) for same in ("@name, a @ b.c, logo@2x.png", "10.0.0.1 127.0.0.1 192.168.1.1 224.0.0.251")),
        *((same, same) for same in ("Version 1.2.3.4, v1.2.3.4, 1.3.6.1.4 999.1.1.1", "2020:12:30 x[2000::2] fe80::1")),
        *((same, same) for same in ["email@example.com 192.0.2.1 2001:db8::1"]),
    ],
)
def test_addresses_are_replaced_and_their_lookalikes_are_not(before, after):
    cleaned, _, _, emails, ips = _Cleaner(False, True, True)(pa.array([f" a\n\n{before}\n"]))
    assert cleaned.to_pylist() == [f" a\n\n{after}\n"]
    stand_ins = sum(map(after.count, ["email@example.com", "192.0.2.1", "2001:db8::1"]))
    assert emails[0].as_py() + ips[0].as_py() == stand_ins * (before != after)


def test_each_part_can_be_turned_off_and_later_steps_go_stale(tmp_path):
    table = make(tmp_path / "t", [text := "Menu\nWrite to a@b.org at 8.8.8.8", "Home"])
    output = cli("clean", table, "--workers", 0)
    assert "That left 1 text empty." in output
    assert output.splitlines()[3].split() == ["removed_c4_lines", "2", "2"]
    assert read(table, "clean_text") == ["Write to email@example.com at 192.0.2.1", ""]
    assert "clean_text" in (shown := cli("show", table, 0))
    assert "[-Menu" in shown
    for flag, part in (("--no-c4", "Menu"), ("--no-emails", "a@b.org"), ("--no-ips", "8.8.8.8")):
        qt.tokenize(table, text_column="clean_text", workers=0)
        cli("clean", table, flag, "--workers", 0)
        assert [each for each in ("Menu", "a@b.org", "8.8.8.8") if each in read(table, "clean_text")[0]] == [part]
        assert states(table)["input_ids"] == "stale"
    assert read(table, "text")[0] == text
    with pytest.raises(qt.QuintainError, match="turned off"):
        qt.clean(table, c4=False, emails=False, ips=False)


@pytest.mark.parametrize("least", [2, 5, 40])
def test_repeated_lines_equal_a_count_over_different_documents(tmp_path, monkeypatch, least):
    monkeypatch.setattr(chunks, "FEWEST_ROWS", 16)
    texts = [f"of {n % 90}\n\n pair {n % 90 // 2}\nfive {n % 90 // 5}\nall\r\nall" for n in range(100)]
    table = make(tmp_path / "t", [*texts, "of 3\nleft out", None])
    qt.clean(table, c4=False, repeated_lines=least, where="id != 100", workers=0)
    counts = Counter(line for text in set(texts) for line in {*map(str.strip, text.split("\n"))} if line)
    expected = ["\n".join(line for line in text.split("\n") if counts[line.strip()] < least) for text in texts]
    assert read(table, "clean_text") == [*expected, None, None]


def test_an_append_can_make_a_line_common(tmp_path):
    table = make(tmp_path / "t", [f"This is article {n}.\n{FOOTER}" for n in range(2)])
    version = qt.clean(table, repeated_lines=3, workers=0).version
    assert qt.clean(table, repeated_lines=3).version == version
    assert FOOTER in read(table, "clean_text")[0]
    lance.write_dataset(pa.table({"id": [2], "text": [FOOTER]}), table, mode="append")
    with pytest.raises(qt.QuintainError, match=r"Run: quintain clean \S+ --repeated-lines 3$"):
        qt.tokenize(table, text_column="clean_text", workers=0)
    assert qt.clean(table, repeated_lines=3, workers=0).removed["removed_repeated_lines"] == (3, 3)
    assert read(table, "clean_text") == ["This is article 0.", "This is article 1.", ""]


def test_a_footer_planted_in_real_articles_goes_and_they_stay(data, tmp_path, ray_address):
    articles = pq.read_table(data / "web/fineweb-700.parquet")["text"].to_pylist()[:100]
    table = make(tmp_path / "t", [f"{text}\n{FOOTER}" for text in articles] + articles[:1] * 60)
    qt.clean(table, c4=False, emails=False, ips=False, repeated_lines=50)
    assert read(table, "clean_text") == articles + articles[:1] * 60


@pytest.mark.parametrize("options", [{}, {"c4": False}, {"repeated_lines": 5}])
def test_crlf_becomes_lf(tmp_path, options):
    text = "One line of words.\n\nAnother line of\rwords.\n"
    lance.write_dataset(pa.table({"text": [text, text.replace("\n", "\r\n")]}), table := tmp_path / "t")
    qt.clean(table, workers=0, **options)
    unix, windows = read(table, "clean_text")
    assert unix == windows and "of\rwords" in unix
    qt.clean(table, crlf=False, workers=0, **options)
    assert "\r\n" in read(table, "clean_text")[1]
