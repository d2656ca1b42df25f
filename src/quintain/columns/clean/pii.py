"""Replaces email addresses and public IP addresses with ones that are reserved for examples."""

import ipaddress
import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

EMAIL, IPV4, IPV6 = "email@example.com", "192.0.2.1", "2001:db8::1"

# Latin, Greek and Cyrillic only: in a script without spaces, the sentence around an address is no part of it.
_LETTER = "A-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u024f\u0370-\u04ff"
_NAME = rf"[{_LETTER}0-9_%+-]"
# The look-behinds and the bounded repeats keep the time linear.
_EMAIL = re.compile(
    rf"(?<!{_NAME}){_NAME}{{1,64}}+(?:[.']{_NAME}{{1,64}}+){{0,8}}@(?:[{_LETTER}0-9-]{{1,63}}\.){{1,8}}"
    rf"(?!(?:png|jpe?g|gif|svg|webp)\b)[{_LETTER}]{{2,63}}"
)
_IP = re.compile(
    r"(?<![A-Za-z0-9])(?<!\d\.)(?<!version )(?<!section )(?:\d{1,3}\.){3}\d{1,3}(?![A-Za-z0-9]|\.\d)"
    r"|(?<![A-Za-z0-9])(?<![0-9a-f]:)[23][0-9a-f]{3}(?:::?[0-9a-f]{1,4}){2,7}(?:::)?(?![A-Za-z0-9])",
    re.ASCII | re.IGNORECASE,
)


def _for_ip(found: str) -> str:
    try:
        address = ipaddress.ip_address(found)
    except ValueError:
        return found
    return found if not address.is_global or address.is_multicast else IPV4 if address.version == 4 else IPV6


def _replace(
    lines: pa.Array, hint: str, pattern: re.Pattern[str], replacement: Callable[[str], str]
) -> tuple[pa.Array, np.ndarray]:
    """Replaces and counts the matches of `pattern`. Arrow first finds the few lines that match the cheaper `hint`."""
    suspect, counts = pc.match_substring_regex(lines, hint), np.zeros(len(lines), np.int32)

    def replaced(place: int) -> str:
        def swap(found: re.Match[str]) -> str:
            counts[place] += (new := replacement(found[0])) != found[0]
            return new

        return pattern.sub(swap, lines[place].as_py())

    new = pa.array(map(replaced, pc.indices_nonzero(suspect).to_pylist()), lines.type)
    return pc.replace_with_mask(lines, suspect, new) if counts.any() else lines, counts


def without_emails(lines: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Returns the lines with their email addresses replaced, and the number of replacements in each."""
    return _replace(lines, "@", _EMAIL, lambda found: EMAIL)


def without_ips(lines: pa.Array) -> tuple[pa.Array, np.ndarray]:
    return _replace(lines, r"\d\.\d+\.\d+\.\d|[23][[:xdigit:]]{3}:[[:xdigit:]:]", _IP, _for_ip)
