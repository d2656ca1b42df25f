"""Writes WARC records by hand, so that tests can also write those that are wrong."""

import gzip


def record(kind, number, block, content_type="application/http; msgtype=response", url=None, fields=None):
    headers = {
        "WARC-Type": kind,
        "WARC-Record-ID": f"<urn:test:{number}>",
        "WARC-Date": "2024-01-02T03:04:05Z",
        "WARC-Target-URI": url or f"https://example.com/{number}",
        **({"WARC-Identified-Payload-Type": "text/html"} if b"Content-Type: text/html" in block[:100] else {}),
        **(fields or {}),
        "Content-Type": content_type,
        "Content-Length": len(block),
    }
    return (
        b"WARC/1.0\r\n" + "".join(f"{k}: {v}\r\n" for k, v in headers.items()).encode() + b"\r\n" + block + b"\r\n\r\n"
    )


def response(number, body, *headers, status=200, content_type="text/html", url=None, fields=None):
    head = "".join(f"{line}\r\n" for line in (f"HTTP/1.1 {status} X", f"Content-Type: {content_type}", *headers))
    return record("response", number, head.encode() + b"\r\n" + body, url=url, fields=fields)


def conversion(number, text, fields=None):
    return record("conversion", number, text.encode(), "text/plain", fields=fields)


def write(path, records):
    path.write_bytes(b"".join(gzip.compress(each, 6) if path.suffix == ".gz" else each for each in records))
    return path


def page(text):
    return f"<html><body><article><p>{text}</p></article></body></html>"
