"""Has a converter write its candidates, in a process of the version's environment."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from django.conf import settings

from batchline.core.config.version_config import VersionConfig
from batchline.core.data.items import Block
from batchline.core.errors import BatchlineError
from batchline.core.system.machine import usable_cores
from batchline.core.versions import Version
from workers.environments.environment import Environment
from workers.optimization.interface import Converted
from workers.processes import messages
from workers.processes.process import ModelProcess, ProcessEnded


class Conversion:
    """A converter's process, which is started again if a candidate crashes it.

    `lossy` says of each candidate, by name, whether it gives up precision. `probes` are the
    converter's made-up items, and `unfit` may say why it has no candidate.
    """

    def __init__(
        self, version: Version, environment: Environment | None, request: messages.Convert
    ) -> None:
        self._version, self._environment, self._request = version, environment, request
        offered = self._start()
        self.lossy, self.unfit = offered.lossy, offered.unfit
        self.probes: Sequence[Block] = messages.unpack_blocks(offered.probes)

    def write(self, name: str, folder: Path) -> Converted:
        """Write a candidate's files into a new folder, or raise BatchlineError with the reason."""
        if not self._process.alive:
            self._start()
        folder.mkdir()
        written: messages.Written = self._ask(messages.WriteCandidate(name, str(folder)))
        return Converted(msgspec.json.decode(written.config, type=VersionConfig), written.notes)

    def close(self) -> None:
        self._process.close()

    def _start(self) -> messages.Offered:
        self._process = ModelProcess(self._version, self._environment, usable_cores())
        try:
            offered: messages.Offered = self._ask(self._request)
        except BaseException:
            self.close()
            raise
        return offered

    def _ask(self, request: messages.Request) -> Any:
        try:
            return self._process.ask(request, settings.BATCHLINE_OPTIMIZE_TIMEOUT_SECONDS)
        except ProcessEnded as ended:
            raise BatchlineError(f"the converter {ended}") from None
