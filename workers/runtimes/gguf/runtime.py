"""Loads a GGUF file into llama.cpp's server, with the flags that suit the version and worker."""

import os
import platform
import sys
from pathlib import Path

from batchline.core.config.gguf_files import gguf_parts
from batchline.core.config.runtime_options import GgufOptions
from batchline.core.errors import InvalidConfig
from batchline.core.system.machine import usable_cores
from workers.generation.runtime import Rolling
from workers.runtimes.base import BuiltIn
from workers.runtimes.gguf.generator import LlamaGenerator
from workers.runtimes.gguf.header import Header, read_header
from workers.runtimes.gguf.program import SETTING, installed_server
from workers.runtimes.gguf.server import LlamaServer

_CONTEXT_TOKENS = 8192
_FLAGS = (
    # Nothing but generation, and the counts by which a hang is found.
    "--offline --no-webui --no-slots --no-mmproj --metrics --log-verbosity 2 --log-colors off",
    # Each slot has a cache of its own, and no prompt moves between slots.
    "--no-kv-unified --cache-ram 0 --ctx-checkpoints 4",
    # It takes the sizes that it is given, or fails. A step is short enough to show progress.
    "--fit off --no-context-shift --batch-size 512",
    # Parameters mean what they do in the built-in loop, whatever the file suggests.
    "--samplers penalties;temperature;top_k;top_p;min_p --top-k 0 --top-p 1 --min-p 0 --mirostat 0",
    "--jinja --reasoning-format deepseek --no-prefill-assistant",
)


class GgufRuntime(BuiltIn):
    """Serves a model that generates text, from a GGUF file or the parts of a split one."""

    options: GgufOptions
    keeps_items_apart = True

    def load(self, path: Path, device: str) -> None:
        gguf_parts(self.model, {file.relative_to(path).as_posix() for file in path.rglob("*")})
        header = read_header(path / self.model)
        if not (program := installed_server(device, os.environ.get(SETTING, ""))):
            raise InvalidConfig(f"this worker has no llama-server; set {SETTING}")
        command = [program, *server_flags(path / self.model, header, self.options, device)]
        try:
            server = LlamaServer(command, _template(header))
        except InvalidConfig as error:
            raise InvalidConfig(error.message.replace(f"{path}/", ""), self.model) from None
        generator = LlamaGenerator(server, header, self.options.slots, device)
        server.watch(lambda: generator.slots.busy, lambda: self.run_timeout_ms / 1000)
        self.generate_with(generating := Rolling(generator))
        context = _context_tokens(header, self.options)
        generating.notes = (
            f"llama.cpp runs {self.options.slots} sequences at once, of up to {context:,} tokens "
            "each. runtime_options.slots and context_tokens change that.",
        )


def server_flags(file: Path, header: Header, options: GgufOptions, device: str) -> list[str]:
    """Return the server's flags, except for its socket and its template."""
    context = _context_tokens(header, options)
    layers = "all" if options.gpu_layers is None else options.gpu_layers
    placement = f"--device CUDA{device.removeprefix('cuda:')} --gpu-layers {layers}"
    if (sys.platform, platform.machine()) == ("darwin", "arm64"):
        placement = f"--gpu-layers {layers}"
    elif device == "cpu":
        # Its build for CPUs would take any GPU through Vulkan, outside every budget.
        placement = "--device none"
    sizes = (
        f"--parallel {options.slots} --ctx-size {options.slots * context} "
        f"--repeat-last-n {context} --threads {options.threads or usable_cores()}"
    )
    return ["--model", str(file), *" ".join([*_FLAGS, sizes, placement]).split()]


def _context_tokens(header: Header, options: GgufOptions) -> int:
    trained = header.context_tokens
    if trained and (options.context_tokens or 0) > trained:
        problem = f"the model's context has only {trained:,} tokens"
        raise InvalidConfig(problem, "runtime_options.context_tokens")
    return options.context_tokens or min(trained or _CONTEXT_TOKENS, _CONTEXT_TOKENS)


def _template(header: Header) -> str:
    """Return a template that adds tools to the model's, or "" if the model's own will do."""
    if "tool_calls" in header.template or not header.template:
        return ""
    return Path(__file__).with_name("tools.jinja").read_text() + header.template


RUNTIME = GgufRuntime
