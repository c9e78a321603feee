"""An image of BusyBox, as an archive and in a registry on loopback."""

import gzip
import hashlib
import io
import json
import os
import subprocess
import tarfile
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

from tests.support.shell import find_tool

_OCI = "application/vnd.oci.image"


def _tar(*entries):
    """Each entry is a name, its bytes, and fields of its `TarInfo`."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for name, data, fields in entries:
            info = tarfile.TarInfo(name)
            for field, value in {"mode": 0o755, "size": len(data), **fields}.items():
                setattr(info, field, value)
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def _digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


@cache
def _layer_and_config():
    """Its user, its entry point and its set-id program must have no effect."""
    busybox = find_tool("busybox")
    applets = set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}
    layer = _tar(
        *((name, b"", {"type": tarfile.DIRTYPE}) for name in ("bin", "etc", "tmp", "opt")),
        ("bin/busybox", Path(busybox).read_bytes(), {}),
        *((f"bin/{one}", b"", {"type": tarfile.SYMTYPE, "linkname": "busybox"}) for one in applets),
        ("opt/id", Path(busybox).read_bytes(), {"mode": 0o4755}),
        ("etc/made-for", b"tests\n", {"uid": 1234, "gid": 1234}),
    )
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine],
        "os": "linux",
        "config": {"Env": ["PATH=/bin", "A=image", "B=image"], "User": "7", "Entrypoint": ["no"]},
        "rootfs": {"type": "layers", "diff_ids": [_digest(layer)]},
    }
    return layer, json.dumps(config).encode()


def docker_archive():
    layer, config = _layer_and_config()
    manifest = [{"Config": "config.json", "RepoTags": ["tiny:1"], "Layers": ["layer.tar"]}]
    files = {
        "layer.tar": layer,
        "config.json": config,
        "manifest.json": json.dumps(manifest).encode(),
    }
    return _tar(*((name, data, {}) for name, data in files.items()))


@contextmanager
def registry():
    """Yields its address. It has one image, `tiny:1`."""
    layer, config = _layer_and_config()
    layer = gzip.compress(layer, 1)

    def described(kind, data):
        return {"mediaType": f"{_OCI}.{kind}", "digest": _digest(data), "size": len(data)}

    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{_OCI}.manifest.v1+json",
        "config": described("config.v1+json", config),
        "layers": [described("layer.v1.tar+gzip", layer)],
    }
    manifest_bytes = json.dumps(manifest).encode()
    pages = {f"/v2/tiny/blobs/{_digest(data)}": data for data in (layer, config)} | {"/v2/": b"{}"}
    pages |= {f"/v2/tiny/manifests/{one}": manifest_bytes for one in ("1", _digest(manifest_bytes))}
    unknown = b'{"errors": [{"code": "MANIFEST_UNKNOWN", "message": "there is no such tag"}]}'

    class Handler(BaseHTTPRequestHandler):
        def handle(self):
            # A client tries TLS first, and must not be kept waiting.
            if self.rfile.peek(1)[:1] == b"\x16":
                self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
            else:
                super().handle()

        def do_GET(self):
            body = pages.get(self.path, unknown)
            self.send_response(404 if body is unknown else 200)
            self.send_header("Content-Type", manifest["mediaType"])
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()
