"""A loopback stand-in for the Hugging Face Hub, after its API documentation.

It serves one private dataset: listings come in pages with a `Link` header, the first request of each kind is
answered 429 with a `RateLimit` header, and files are redirected to a store that answers `Range`.
"""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

REPOSITORY, TOKEN, PAGE = "owner/name", "hf_test", 2


@contextmanager
def serve(files, refusals=None, gate=None):
    """Yields the endpoint, and the list of (status, path) that it has answered.

    `refusals` has the statuses with which to answer the first requests for the dataset's "info" and to the "store".
    With a `gate`, the dataset is listed, and each request for a file gets a 403 with those headers.
    """
    log, limited = [], set()

    def entry(path):
        if path in files:
            return {
                "type": "file",
                "path": path,
                "size": len(files[path]),
                "oid": hashlib.sha1(files[path]).hexdigest(),
            }
        return {"type": "directory", "path": path, "size": 0, "oid": "0" * 40}

    def paths():
        return sorted({"/".join(path.split("/")[:depth]) for path in files for depth in range(1, path.count("/") + 2)})

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

        def reply(self, status, body=b"", **headers):
            log.append((status, unquote(self.path)))
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name.replace("_", "-"), str(value))
            self.end_headers()
            self.wfile.write(body)

        def do_POST(self):
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            self.reply(200, [entry(path) for path in asked if path in paths()])

        def do_GET(self):
            url = urlsplit(self.path)
            url = url._replace(path=url.path.replace("0" * 40, "main"))  # the only commit
            path, query = unquote(url.path), parse_qs(url.query)
            kind = (
                "store"
                if path.startswith("/store/")
                else "other"
                if "/tree/" in path or "/resolve/" in path
                else "info"
            )
            if refusals and refusals.get(kind):
                return self.reply(refusals[kind].pop(0), {"error": "Not now."})
            if path.startswith("/store/"):
                data = files[path.removeprefix("/store/")]
                first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
                return self.reply(206, data[first : last + 1], Content_Range=f"bytes {first}-{last}/{len(data)}")
            if self.headers["Authorization"] != f"Bearer {TOKEN}" or REPOSITORY not in path:
                return self.reply(401, {"error": "Invalid username or password."}, X_Error_Code="RepoNotFound")
            if gate is not None and "/resolve/" in path:
                return self.reply(403, {"error": "Access to this dataset is restricted."}, **gate)
            kind = "resolvers" if "/resolve/" in path else "api" if "cursor" in query else None
            if kind and kind not in limited:
                limited.add(kind)
                return self.reply(
                    429, RateLimit=f'"{kind}";r=0;t=1', RateLimit_Policy=f'"fixed window";"{kind}";q=9;w=300'
                )
            if "/resolve/main/" in path:
                return self.reply(302, Location=f"/store/{url.path.partition('/resolve/main/')[2]}")
            if "/tree/main" not in path:
                return self.reply(200, {"id": REPOSITORY, "sha": "0" * 40})
            folder = path.partition("/tree/main")[2].strip("/")
            if folder and (folder not in paths() or folder in files):
                return self.reply(404, {"error": "Entry not found"}, X_Error_Code="EntryNotFound")
            inside = [each for each in paths() if each.startswith(f"{folder}/".lstrip("/"))]
            if query.get("recursive", [""])[0].lower() not in ("true", "1"):
                inside = [each for each in inside if each.rpartition("/")[0] == folder]
            at = int(query.get("cursor", [0])[0])
            following = f"{endpoint}{url.path}?{re.sub('&?cursor=.*', '', url.query)}&cursor={at + PAGE}"
            link = {"Link": f'<{following}>; rel="next"'} if at + PAGE < len(inside) else {}
            return self.reply(200, [entry(each) for each in inside[at : at + PAGE]], **link)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield endpoint, log
        finally:
            server.shutdown()
