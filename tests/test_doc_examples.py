"""Every command and config that a page shows is one that the product takes."""

import re
import shlex

import click
import pytest

from batchline.cli import main
from batchline.core.config.version_config import VersionConfig, parse_config, read_yaml
from tests.support.pages import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *ROOT.glob("examples/*/*.md")]


def blocks(language):
    pattern = rf"```{language}\n(.*?)```"
    return [(p.name, text) for p in PAGES for text in re.findall(pattern, p.read_text(), re.S)]


def parse(command, words):
    """Raises for an unknown command or option, or too many arguments. Opens no file."""
    context = click.Context(command)
    while isinstance(command, click.Group):
        _, command, words = command.resolve_command(context, words)
    context = click.Context(command, **command.context_settings)
    _, left_over, _ = command.make_parser(context).parse_args(words)
    assert not left_over


def test_every_command_exists_and_takes_its_options():
    lines = [
        (page, line)
        for page, text in blocks("sh")
        for line in re.findall(r"(?m)(?:^|uv run |\| |=\S+ )batchline ([^\n)|&]+)", text)
    ]
    assert len(lines) > 50
    for page, line in lines:
        try:
            parse(main, shlex.split(line, comments=True))
        except click.UsageError as error:
            pytest.fail(f"{page}: batchline {line}: {error}")


def test_every_config_parses():
    documents = [read_yaml(text, page) for page, text in blocks("yaml")]
    configs = [data for data in documents if set(data) & set(VersionConfig.__struct_fields__)]
    assert len(configs) > 10
    for data in configs:
        parse_config(data)
