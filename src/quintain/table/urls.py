"""Puts URLs and host names into one spelling, and finds their domains by the public suffix list."""

import functools
import re
from typing import Any
from urllib.parse import unquote

import idna

# As a browser reads it: an optional scheme, any user name, the host, any port, and the rest up to a fragment.
_URL = re.compile(
    r"(?:[a-z][a-z0-9+.-]*:[/\\]+|//)?(?:[^/\\?#]*@)?(\[[^\]/]*\]|[^/\\?#:]*)(?::[^/\\?#]*)?([^#]*)", re.I | re.S
)
_IP = re.compile(r"[0-9.]+|\[.*")
_WWW = re.compile(r"www\d*\.")


@functools.cache
def _public_suffixes() -> Any:
    from publicsuffixlist import PublicSuffixList

    return PublicSuffixList()  # which reads the copy of the list in that package


def split(url: str) -> tuple[str, str]:
    """Returns a URL's host, in ASCII and without "www.", and its path and query, unescaped. Both are in lower case."""
    host, rest = _URL.match(url.strip()).groups()  # type: ignore[union-attr]
    return _host(host), unquote(rest).replace("\\", "/").lower()


def page_of(url: str) -> str:
    """Spells a URL without its scheme, port, fragment or last slash. The path keeps its case, which may matter."""
    host, rest = _URL.match(url.strip()).groups()  # type: ignore[union-attr]
    return _host(host) + unquote(rest).removesuffix("/")


@functools.lru_cache(65_536)
def _host(host: str) -> str:
    if not (host := unquote(host)).isascii():
        try:
            labels = idna.uts46_remap(host, std3_rules=False).split(".")
            host = ".".join(each if each.isascii() else f"xn--{each.encode('punycode').decode()}" for each in labels)
        except idna.IDNAError:  # no such host can exist
            pass
    host = host.lower().strip(".")
    # "www.gov.uk" stays, since "gov.uk" would stand for every site below it.
    return rest if (www := _WWW.match(host)) and _public_suffixes().is_private(rest := host[www.end() :]) else host


def with_parents(host: str) -> list[str]:
    """Lists a host and the domains above it, the longest first."""
    return [host] if _IP.fullmatch(host) else [host, *(host[dot.end() :] for dot in re.finditer(r"\.", host))]


def domain_of(url: str) -> str | None:
    """Returns the part of a URL's host that one can register, such as "bbc.co.uk"; the host itself if it has none."""
    host = split(url)[0]
    return host if _IP.fullmatch(host) else _public_suffixes().privatesuffix(host) or host or None
