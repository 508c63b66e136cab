"""Writes the form's request as `curl` and as Python. Both read the key from BATCHLINE_API_KEY."""

import base64
import json
import shlex
from typing import Any, NamedTuple

from batchline.codecs.tensors.json_items import main_input
from batchline.core.data.generation import generates
from batchline.core.data.signature import Signature
from inference.try_it.form import FormItem

BODY_FILE = "request.json"
# A longer body is a file to download: nobody reads it, and a shell limits an argument's length.
_INLINE_CHARACTERS = 2000


class Snippets(NamedTuple):
    """The code that repeats a request, as a shell command and as a Python program."""

    curl: str
    python: str
    # The address of BODY_FILE's content, if a snippet reads that file.
    download: str


def snippets(url: str, ref: str, signature: Signature, typed: FormItem) -> Snippets:
    """Return the snippets for an item. `url` is the server's, with no slash at its end."""
    body = json.dumps(typed.body)
    streamed = generates(signature)
    options = _form(signature, typed) or [
        "-H 'Content-Type: application/json'",
        f"-d {shlex.quote(body)}" if len(body) <= _INLINE_CHARACTERS else f"-d @{BODY_FILE}",
    ]
    address = shlex.quote(f"{url}/api/v1/models/{ref}/{'stream' if streamed else 'predict'}")
    first = f"curl {'-N ' if streamed else ''}{address}"
    curl = " \\\n  ".join([first, '-H "Authorization: Bearer $BATCHLINE_API_KEY"', *options])
    python, reads_body = _python(url, ref, typed, streamed)
    download = ""
    if reads_body or options[-1] == f"-d @{BODY_FILE}":
        download = f"data:application/json;base64,{base64.b64encode(body.encode()).decode()}"
    return Snippets(curl, python, download)


def _form(signature: Signature, typed: FormItem) -> list[str]:
    """Return curl's options for an item that is one uploaded file, or none for any other item."""
    spec = main_input(signature)
    if spec is None or not [spec.name] == list(typed.files) == list(typed.inputs):
        return []
    # Within curl's own quotes, a name may hold the `;` and `,` that it would otherwise read.
    name = typed.files[spec.name].replace("\\", "\\\\").replace('"', '\\"')
    options = ["-F " + shlex.quote(f'file=@"{name}"')]
    if typed.parameters:
        options.append("--form-string " + shlex.quote(f"parameters={json.dumps(typed.parameters)}"))
    return options


def _python(url: str, ref: str, typed: FormItem, streamed: bool) -> tuple[str, bool]:
    """Return the Python program, and whether it reads BODY_FILE."""
    values = {
        name: _literal(value) for name, value in typed.inputs.items() if name not in typed.files
    }
    others = "".join(f",\n    {_literal(inputs)}" for inputs in typed.others)
    reads_body = sum(map(len, values.values())) + len(others) > _INLINE_CHARACTERS
    if reads_body:
        imports = ["import json", "from pathlib import Path"]
        items = f'json.loads(Path("{BODY_FILE}").read_text())["items"]'
        inputs = f'[item["inputs"] for item in {items}]' if others else f'{items}[0]["inputs"]'
    else:
        imports = ["from pathlib import Path"] if typed.files else []
        values |= {name: f"Path({_literal(f)}).read_bytes()" for name, f in typed.files.items()}
        inputs = "{" + ", ".join(f"{_literal(name)}: {v}" for name, v in values.items()) + "}"
        inputs = f"[\n    {inputs}{others},\n]" if others else inputs
    arguments = f'"{ref}", inputs'
    arguments += f", parameters={_literal(typed.parameters)}" if typed.parameters else ""
    lines = [*imports, *([""] if imports else []), "import batchline", ""]
    lines += [f"client = batchline.Client({_literal(url)})", f"inputs = {inputs}"]
    if streamed:
        lines += [
            f"for token in client.stream({arguments}):",
            '    print(token.text, end="", flush=True)',
        ]
    else:
        shown = "[result.outputs for result in results]" if others else "results[0].outputs"
        lines += [f"results = client.predict({arguments})", f"print({shown})"]
    return "\n".join(lines), reads_body


def _literal(value: Any) -> str:
    """Return a value's `repr`, with double quotes wherever that changes nothing."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(k)}: {_literal(v)}" for k, v in value.items()) + "}"
    text = repr(value)
    plain = isinstance(value, str) and '"' not in value and "'" not in value
    return f'"{text[1:-1]}"' if plain else text
