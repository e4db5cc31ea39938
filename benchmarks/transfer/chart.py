"""A bar chart as SVG."""

from html import escape

WIDTH, LABELS, ROW = 640, 170, 22


def bars(title: str, groups: dict[str, dict[str, float]]) -> str:
    """Each group's first bar is drawn as ours, and its last as a limit. All share one scale."""
    scale = (WIDTH - LABELS - 60) / max(value for group in groups.values() for value in group.values())
    y = 28
    parts = [f'<text x="12" y="{y}" font-size="15" font-weight="bold">{escape(title)}</text>']
    for heading, group in groups.items():
        y += ROW + 8
        parts.append(f'<text x="12" y="{y}" font-weight="bold">{escape(heading)}</text>')
        paints = ['fill="#1f6feb"', *['fill="#8c959f"'] * (len(group) - 2), 'fill="none" stroke="#8c959f"']
        for (name, value), paint in zip(group.items(), paints, strict=True):
            y += ROW
            parts += [
                f'<text x="{LABELS - 8}" y="{y}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{LABELS}" y="{y - 13}" width="{value * scale:.0f}" height="16" {paint}/>',
                f'<text x="{LABELS + value * scale + 6:.0f}" y="{y}">{value:.2f}</text>',
            ]
    size = f'width="{WIDTH}" height="{y + 18}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
