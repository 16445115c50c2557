"""A bar chart, as SVG."""

from collections.abc import Mapping
from html import escape

_WIDTH, _LEFT, _RIGHT, _LINE = 760, 250, 60, 17


def bar_chart(title: str, groups: Mapping[str, Mapping[str, float]], highlighted: str) -> str:
    unit = (_WIDTH - _LEFT - _RIGHT) / max(value for bars in groups.values() for value in bars.values())
    shapes, y = [f'<text x="10" y="20" font-weight="bold">{escape(title)}</text>'], 30
    for group, bars in groups.items():
        shapes.append(f'<text x="10" y="{(y := y + 8) + 12}" font-weight="bold">{escape(group)}</text>')
        for name, value in bars.items():
            colour = "#1f6feb" if name == highlighted else "#aaa"
            shapes += [
                f'<text x="{_LEFT - 6}" y="{y + 12}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{_LEFT}" y="{y + 2}" width="{value * unit:.1f}" height="{_LINE - 4}" fill="{colour}"/>',
                f'<text x="{_LEFT + value * unit + 5:.1f}" y="{y + 12}">{value:.2f}</text>',
            ]
            y += _LINE
    font = 'font-family="sans-serif" font-size="12"'
    frame = f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y + 10}" {font}>'
    return "\n".join([frame, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])
