"""Running the commands of a how-to as they are written."""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def commands(page, heading):
    """The shell blocks under that heading."""
    text = (ROOT / "docs" / "howto" / f"{page}.md").read_text()
    section = text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```sh\n(.*?)```", section, re.S)


def run(script, env, folder):
    subprocess.run(["sh", "-ec", script], env=env, cwd=folder, check=True)
