"""Draws values by denoising step as an SVG file, one panel under another."""

import html
from collections.abc import Iterator, Mapping, Sequence

_LEFT, _WIDTH, _HEIGHT, _PITCH = 60, 560, 130, 205
_COLOURS = ("#1f6fb2", "#d1602a")


def _panel(title: str, lines: Mapping[str, Sequence[float]]) -> Iterator[str]:
    top, steps = max(max(values) for values in lines.values()) or 1, len(next(iter(lines.values())))

    def x(step: int) -> float:
        return _LEFT + _WIDTH * (step + 0.5) / steps

    yield f'<text x="{_LEFT}" y="-12" font-weight="bold">{html.escape(title)}</text>'
    for share in (0, 0.5, 1):
        y = _HEIGHT * (1 - share)
        yield f'<path d="M{_LEFT} {y}h{_WIDTH}" stroke="#ccc"/>'
        yield f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{share * top:.2g}</text>'
    for step in range(0, steps, -(-steps // 10)):
        yield f'<text x="{x(step):.1f}" y="{_HEIGHT + 16}" text-anchor="middle">{step}</text>'
    yield f'<text x="{_LEFT + _WIDTH / 2}" y="{_HEIGHT + 32}" text-anchor="middle">step</text>'
    for number, ((name, values), colour) in enumerate(zip(lines.items(), _COLOURS, strict=False)):
        points = " ".join(f"{x(step):.1f},{_HEIGHT * (1 - value / top):.1f}" for step, value in enumerate(values))
        yield f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>'
        place = f'x="{_LEFT + _WIDTH - 110 * number}" y="-12" text-anchor="end"'
        yield f'<text {place} fill="{colour}">{html.escape(name)}</text>'


def plot(panels: Mapping[str, Mapping[str, Sequence[float]]]) -> str:
    """`panels` maps a title to one or two named lines."""
    size = f'width="{_LEFT + _WIDTH + 20}" height="{_PITCH * len(panels)}"'
    parts = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">']
    parts.append(f'<rect {size} fill="white"/>')
    for number, (title, lines) in enumerate(panels.items()):
        parts += [f'<g transform="translate(0 {35 + _PITCH * number})">', *_panel(title, lines), "</g>"]
    return "\n".join([*parts, "</svg>\n"])
