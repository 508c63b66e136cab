"""The results of `speed` as an SVG picture: a panel of bars for each column of the table."""

from collections.abc import Iterator
from html import escape

from benchmarks import bare
from benchmarks.report import number
from benchmarks.rounds import Result
from benchmarks.standings import OURS, TITLES, UNBATCHED, Columns, unit

_PANEL, _LABEL, _BAR, _LINE, _MARGIN = 440, 170, 190, 20, 20
# It has a ground of its own, since a page's theme need not be the system's.
_STYLE = """
svg { --ground: #fff; --ink: #1f2328; --soft: #59636e; --ours: #0969da; --peer: #afb8c1 }
@media (prefers-color-scheme: dark) {
  svg { --ground: #0d1117; --ink: #e6edf3; --soft: #9198a1; --ours: #4493f8; --peer: #4d5661 }
}
text { font: 12px system-ui, sans-serif; fill: var(--soft) }
.title { font-size: 14px; font-weight: 600; fill: var(--ink) }
.title tspan { font-size: 12px; font-weight: 400; fill: var(--soft) }
.ground { fill: var(--ground) }
.peer rect { fill: var(--peer) }
.ours rect { fill: var(--ours) }
.ours text { fill: var(--ink); font-weight: 600 }
line { stroke: var(--ink) }
"""


def draw(columns: Columns) -> str:
    """Two panels abreast. A bar is the median round, and its line spans all the rounds."""
    panels = [list(_panel(name, n, column)) for (name, n), column in columns.items()]
    parts, top = [], _MARGIN
    for first in range(0, len(panels), 2):
        abreast = panels[first : first + 2]
        for index, panel in enumerate(abreast):
            parts += [
                f'<g transform="translate({_MARGIN + index * _PANEL} {top})">',
                *panel,
                "</g>",
            ]
        top += max(map(len, abreast)) * _LINE + 2 * _MARGIN
    size = f"0 0 {2 * (_PANEL + _MARGIN)} {top}"
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="{size}" role="img">',
            "<title>batchline beside other model servers</title>",
            f"<style>{_STYLE}</style>",
            '<rect class="ground" width="100%" height="100%" rx="6"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _panel(name: str, connections: int, column: list[Result]) -> Iterator[str]:
    """An element a line. The bare loop is only named: its bar could flatten all the others."""
    best: dict[str, Result] = {}
    for result in column:
        if result.row not in UNBATCHED:
            best.setdefault(result.row, result)
    limit = best.pop(bare.ROW, None)
    note = f"{unit(connections)}, {'lower' if connections == 1 else 'higher'} is better"
    note += f"; a bare loop: {number(limit.figure)}" if limit else ""
    title = f'{name} x{connections}<tspan dx="8">{note}</tspan>'
    yield f'<text class="title" y="12">{title}</text>'
    longest = max((max(result.figures) for result in best.values()), default=1)
    for line, result in enumerate(best.values(), 1):
        figures = (min(result.figures), result.figure, max(result.figures))
        low, middle, high = (figure / longest * _BAR for figure in figures)
        value = number(result.figure) + " (JSON)" * result.as_json
        label = escape(TITLES[result.row].replace("`", ""))
        yield (
            f'<g class="{"ours" if result.row in OURS else "peer"}" '
            f'transform="translate({_LABEL} {line * _LINE + 12})">'
            f'<text x="-8" y="4" text-anchor="end">{label}</text>'
            f'<rect y="-7" width="{max(middle, 1):.1f}" height="14" rx="2"/>'
            f'<line x1="{low:.1f}" x2="{high:.1f}"/>'
            f'<text x="{high + 6:.1f}" y="4">{value}</text>'
            "</g>"
        )
