"""Draws panels of horizontal bars as an SVG picture."""

from collections.abc import Mapping, Sequence
from html import escape

from benchmarks.markdown import number

_WIDTH, _LABEL, _BAR, _LINE, _MARGIN = 880, 170, 190, 20, 20
# A panel that has the picture's whole width has room for longer labels.
_WIDE_LABEL = 420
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


def draw_bars(name: str, panels: Mapping[str, Sequence[tuple[str, float]]]) -> str:
    """Return a picture with a panel of labelled bars under each title, all to one scale."""
    longest = max(figure for bars in panels.values() for _, figure in bars)
    drawn = []
    for heading, bars in panels.items():
        lines = [title(heading)]
        # Where no bar is named as batchline's, all are.
        ours = [label for label, _ in bars if label.startswith("batchline")]
        for line, (label, figure) in enumerate(bars, 1):
            value = number(int(figure) if figure.is_integer() else figure)
            marked = not ours or label in ours
            lines.append(bar(line, label, value, [figure / longest] * 3, marked, _WIDE_LABEL))
        drawn.append(lines)
    return picture(name, drawn, abreast=1)


def title(text: str, note: str = "") -> str:
    """Return a panel's first line."""
    return f'<text class="title" y="12">{escape(text)}<tspan dx="8">{escape(note)}</tspan></text>'


def bar(
    line: int, label: str, value: str, shares: Sequence[float], ours: bool, left: int = _LABEL
) -> str:
    """Return one line of a panel. `shares` are the lowest, median and highest figure, up to 1."""
    low, middle, high = (share * _BAR for share in shares)
    return (
        f'<g class="{"ours" if ours else "peer"}" '
        f'transform="translate({left} {line * _LINE + 12})">'
        f'<text x="-8" y="4" text-anchor="end">{escape(label.replace("`", ""))}</text>'
        f'<rect y="-7" width="{max(middle, 1):.1f}" height="14" rx="2"/>'
        f'<line x1="{low:.1f}" x2="{high:.1f}"/>'
        f'<text x="{high + 6:.1f}" y="4">{value}</text>'
        "</g>"
    )


def picture(name: str, panels: Sequence[Sequence[str]], abreast: int = 2) -> str:
    """Lay out panels, each a sequence of lines, and return the SVG document."""
    parts, top = [], _MARGIN
    for first in range(0, len(panels), abreast):
        row = panels[first : first + abreast]
        for index, panel in enumerate(row):
            left = _MARGIN + index * _WIDTH // abreast
            parts += [f'<g transform="translate({left} {top})">', *panel, "</g>"]
        top += max(map(len, row)) * _LINE + 2 * _MARGIN
    size = f"0 0 {_WIDTH + 2 * _MARGIN} {top}"
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="{size}" role="img">',
            f"<title>{escape(name)}</title>",
            f"<style>{_STYLE}</style>",
            '<rect class="ground" width="100%" height="100%" rx="6"/>',
            *parts,
            "</svg>\n",
        ]
    )
