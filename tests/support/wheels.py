"""Writes tiny packages, so that a folder can stand for a package index, and serves one."""

import base64
import io
import tarfile
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import distribution


def write_wheel(folder, name, release, files=None, requires=(), tag="py3-none-any"):
    """`files` maps each path in the wheel to its content, and may replace its metadata.

    With none, the wheel has one module, whose RELEASE is its release.
    """
    stem = f"{name.replace('-', '_')}-{release}"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {release}\n"
    files = {
        f"{stem}.dist-info/METADATA": metadata + "".join(f"Requires-Dist: {r}\n" for r in requires),
        **(files or {f"{name}.py": f"RELEASE = {release!r}\n"}),
        f"{stem}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        f"{stem}.dist-info/RECORD": "",
    }
    files[f"{stem}.dist-info/RECORD"] = "".join(f"{path},,\n" for path in files)
    folder.mkdir(exist_ok=True)
    wheel = folder / f"{stem}-{tag}.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, content in files.items():
            archive.writestr(path, content)
    return wheel


def repack(folder, *names):
    """Write a wheel of each of these installed packages."""
    for name in names:
        package = distribution(name)
        left_out = {"..", "tests", "__pycache__"}
        paths = [path for path in package.files if not left_out & set(path.parts)]
        write_wheel(folder, name, package.version, {str(p): p.read_binary() for p in paths})


def source_package(folder, name, release, script):
    """A package with no wheel, whose build runs `script`."""
    made = write_wheel(folder.parent, name, release)
    backend = (
        "import os, shutil\n"
        "def build_wheel(folder, config_settings=None, metadata_directory=None):\n"
        f"    {script}\n"
        f"    shutil.copy({str(made)!r}, folder)\n"
        f"    return {made.name!r}\n"
    )
    project = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    with tarfile.open(folder / f"{name}-{release}.tar.gz", "w:gz") as archive:
        for inner, text in {"backend.py": backend, "pyproject.toml": project}.items():
            entry = tarfile.TarInfo(f"{name}-{release}/{inner}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))


@contextmanager
def index(folder, login):
    """Serve a folder to callers who log in as `user:password`. Clear `open` to hold them up."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.open.wait()
            name = self.path.rstrip("/").rpartition("/")[2]
            links = [f'<a href="/files/{f.name}">{f.name}</a>' for f in folder.glob(f"{name}-*")]
            status, body = (200, "".join(links).encode()) if links else (404, b"")
            if (folder / name).is_file():
                status, body = 200, (folder / name).read_bytes()
            if (
                self.headers["Authorization"]
                != f"Basic {base64.b64encode(login.encode()).decode()}"
            ):
                status, body = 401, b""
            self.send_response(server.status or status)
            self.send_header("Content-Type", "text/html")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.open, server.status = threading.Event(), None
        server.open.set()
        server.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.open.set()
        server.shutdown()
