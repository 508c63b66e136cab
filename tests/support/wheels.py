"""Writes wheels, so that a folder can stand for a package index."""

import zipfile
from importlib.metadata import distribution


def write_wheel(folder, name, release, files):
    """`files` maps each path in the wheel to its content, and may replace its metadata."""
    stem = f"{name.replace('-', '_')}-{release}"
    files = {
        f"{stem}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {release}\n",
        **files,
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{stem}.dist-info/RECORD": "",
    }
    files[f"{stem}.dist-info/RECORD"] = "".join(f"{path},,\n" for path in files)
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as archive:
        for path, content in files.items():
            archive.writestr(path, content)


def repack(folder, *names):
    """Write a wheel of each of these installed packages."""
    for name in names:
        package = distribution(name)
        left_out = {"..", "tests", "__pycache__"}
        paths = [path for path in package.files if not left_out & set(path.parts)]
        write_wheel(folder, name, package.version, {str(p): p.read_binary() for p in paths})
