import random
import time

import pyarrow as pa
import pytest

from quintain.columns.clean import pii


def cleaned(line):
    lines, emails = pii.without_emails(pa.array([line]))
    lines, ips = pii.without_ips(lines)
    return lines[0].as_py(), emails[0] + ips[0]


EMAILS = [
    *("ann@site.com", "a@b.co", "a@b.io", "b@c.co.uk", "ANN@SITE.ORG", "ann.o'neil+x@mail.uni-köln.de", "1234@163.com"),
    *("ann@example.org", "ann@planted.test", "ann@mail.example", "x@y.test", "ann@corp.internal"),
    *("ann@studio.photography", "ann@site.dev", "ann@site.to", "self@site.net", "ann@self.com", "git@ann-lee.net"),
    *(
        "nguyễn@site.vn",
        "иван@пример.рф",
        "ann@site.xn--p1ai",
        "ann%40site.org",
        "ann\uff20site.jp",
        f"{'a' * 90}@site.org",
    ),
]
EMAIL_PLACES = [
    *("{}", "Write to {}.", "{}. Thanks", "{}.Thanks", "{}.It is", "<{}>", "({})", "[{}](#top)", "mailto:{}?subject=x"),
    *(
        "'{}',",
        "f'{}'",
        "_{}_",
        "-{}",
        "to:\\n{}\\n",
        "连络我{}谢谢",
        "メール{}。",
        "{}(Ann)",
        "{}:hunter2",
        "/list/{}/thread",
    ),
]


@pytest.mark.parametrize("place", EMAIL_PLACES)
def test_an_email_is_replaced_wherever_it_stands(place):
    found = {email: cleaned(place.format(email)) for email in EMAILS}
    assert found == dict.fromkeys(EMAILS, (place.format("email@example.com"), 1))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("ann@site.comor call", "email@example.comor call"),
        ("info@firma.deTelefon", "email@example.comTelefon"),
        ("to ann@gmail.con, please", "to email@example.com, please"),
        ("E-mail: ann@site.cmo", "E-mail: email@example.com"),
        ('to "ann lee"@site.org', "to email@example.com"),
        ("邮箱 张三@example.cn", "邮箱 email@example.com"),
        ("{ann,bob}@cs.site.edu", "email@example.com"),
        ("a@b.org,c@d.org", "email@example.com,email@example.com"),
        ("smtp://ann@site.org:pw@host", "smtp://email@example.com:pw@host"),
        ("From 8.8.8.8:53 and 93.184.216.34.", "From 192.0.2.1:53 and 192.0.2.1."),
        ("服务器8.8.8.8是", "服务器192.0.2.1是"),
        ("[IPv6:2606:4700:4700::1111], [2a00:1450::e]:80", "[IPv6:2001:db8::1], [2001:db8::1]:80"),
    ],
)
def test_an_address_in_an_odd_form_is_replaced(before, after):
    assert cleaned(before)[0] == after


@pytest.mark.parametrize(
    "place",
    [
        *("ping {}", "The server is at {}.", "http://{}/x", "{}:8080", "{}/24", "root@{}", "ip.addr=={}", "IP: {}"),
        *("It came from {}", "{} - - [10/Oct/2020]", "nameserver {}", 'host = "{}"', "{} was blocked", "DNS {}"),
        "wiki/Special:Contributions/{}",
    ],
)
def test_even_small_numbers_are_an_address_where_they_are_used_as_one(place):
    for address in ("4.2.1.7", "1.2.3.4", "18.0.3.200", "8.8.8.8"):
        assert cleaned(place.format(address)) == (place.format("192.0.2.1"), 1), address


@pytest.mark.parametrize("place", ["{}", "Contact {} now", "Google ({})", "See {}", "{} Chicago"])
def test_a_random_public_address_needs_no_words_around_it(place):
    chance = random.Random(0)
    addresses = [".".join(str(chance.randint(21, 99)) for _ in range(4)) for _ in range(200)]
    assert {cleaned(place.format(address))[0] for address in addresses} == {place.format("192.0.2.1")}


@pytest.mark.parametrize(
    "text",
    [
        *(
            "s = q@k.transpose(-2, -1)",
            "x@w.T",
            "res = A@result.id",
            "git+https://github.com/a/b@main.zip",
            "opencv-python 4.10.0.84",
            "upgrade from 19.3.0.0 to 21.4.0.0",
            "x@w.mT",
            "a@b.sum()",
            "self.w@x.data",
            "x@self.net",
            "x@self.fc.weight",
        ),
        *("x@w.to(device)", "a@b.dot(c)", "a@b.mm(c)", "X@pca.components_", "h@model.net.weight", "A@np.linalg.inv(B)"),
        *(
            "x@w.to_dense()",
            "x@w.toArray()",
            "inputs@weights.data.T",
            "x@model.compute(y)",
            "this@Main.name",
            "a @ b.co",
        ),
        *("@app.route('/')", "+@pytest.mark.run", "-@app.post('/')", '"\\n@app.post"', "@name", "getty@tty1.service"),
        *("pkg@1.2.3", "npm i @types/node@18.x", "pkg@1.2.3.zip", "pkg@1.0.0-beta.rc", "logo@2x.png", "icon@2x.ai"),
        *(
            "git@github.com:org/repo.git",
            "git@code.site.org:org/repo",
            "ssh -T git@github.com",
            "scp a me@site.org:/tmp",
        ),
        *("postgres://app:pw@db.site.org/app", "ssh://hg@site.org/x", "medium.com/@ann.blog", '"%s@site.org" % name'),
        *(
            "v1.2.3.4",
            "numpy==1.2.3.4",
            "tool==23.11.2.40",
            "opencv-python>=4.8.0.76",
            "pkg@1.2.3.4",
            "pkg-1.2.3.4.zip",
        ),
        *("Chrome/120.0.0.0 Safari/537.36", "OPR/45.0.2.12", "release 4.2.1.7", "Python 3.11.7.1", "numpy 1.26.4.0"),
        *('"version": "52.14.3.7"', "<Version>1.1.1.1</Version>", 'AssemblyVersion("1.0.0.1")', "Upgrade to 4.2.1.7"),
        *("See 3.2.1.4.", "Section 4.2.2.1", "§ 31.2.1.4", "## 1.1.1.1 Server setup", "EC 1.1.1.37", "OID 2.5.4.3"),
        *("Install nginx 1.21.4.1 on the server", "The server runs Python 3.11.7.1", "1.3.6.1.4.1.311", "999.1.1.1"),
        *(
            "10.0.0.1 127.0.0.1 192.168.1.1 224.0.0.251",
            "a[::2] x[2000::2] std::vector 2020:12:30 fe80::1 fd00:2606:1::1",
        ),
        "email@example.com 192.0.2.1 2001:db8::1",
    ],
)
def test_what_only_looks_like_an_address_stays(text):
    assert cleaned(text) == (text, 0)


@pytest.mark.parametrize("piece", ["a", "a.", "a@", "a@a.", "@a.b", "1.", "1.2.3.4 ", "2000:"])
def test_a_long_line_takes_linear_time(piece):
    def seconds(repeats):
        began = time.process_time()
        cleaned(piece * repeats + "@b.c 1.2.3.4")
        return time.process_time() - began

    assert seconds(8000) < 30 * seconds(1000) + 0.05
