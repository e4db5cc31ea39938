"""A chart of goodput against the split, as SVG."""

from pdmesh.planner.search import Search

WIDTH, HEIGHT = 640, 360
LEFT, RIGHT, TOP, BOTTOM = 70, 615, 70, 305
BLUE, GREY = "#1f6feb", "#57606a"


def svg(search: Search) -> str:
    """Draw the chart. Nothing in it comes from a user's text, so nothing needs escaping."""
    unsplit = search.unsplit
    best = search.best_split
    slo = unsplit.slo
    devices = unsplit.both
    most = max(plan.goodput_per_second for plan in (unsplit, *search.splits)) or 1.0

    def x(prefill: int) -> float:
        return round(LEFT + (RIGHT - LEFT) * prefill / devices, 1)

    def y(goodput: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * goodput / most, 1)

    level = y(unsplit.goodput_per_second)
    points = [(x(plan.prefill), y(plan.goodput_per_second)) for plan in search.splits]
    limits = f"first token within {slo.ttft_ms:g} ms, p99 gap within {slo.gap_ms:g} ms"
    parts = [
        _text(12, 24, f"Goodput of {devices:,} devices, in requests a second (simulated)", "start", "bold"),
        _text(12, 42, limits, "start"),
        f'<path d="M{LEFT} {TOP}V{BOTTOM}H{RIGHT}" fill="none" stroke="{GREY}"/>',
        *(_text(LEFT - 8, y(most * at / 4) + 4, f"{most * at / 4:.4g}", "end") for at in range(5)),
        *(_text(x(at), BOTTOM + 18, f"{at:,}") for at in sorted({devices * at // 8 for at in range(9)})),
        _text((LEFT + RIGHT) / 2, BOTTOM + 42, "prefill nodes; the others decode"),
        f'<path d="M{LEFT} {level}H{RIGHT}" stroke="{GREY}" stroke-dasharray="5 4"/>',
        _text(RIGHT, level - 6, "not split", "end"),
        f'<polyline points="{" ".join(f"{a},{b}" for a, b in points)}" fill="none" stroke="{BLUE}"/>',
        *(f'<circle cx="{a}" cy="{b}" r="3.5" fill="{BLUE}"/>' for a, b in points),
    ]
    if best:
        label = f"{best.prefill:,} + {best.decode:,}"
        parts.append(_text(x(best.prefill), y(best.goodput_per_second) - 9, label, weight="bold"))
    size = f'width="{WIDTH}" height="{HEIGHT}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def _text(x: float, y: float, text: str, anchor: str = "middle", weight: str = "normal") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}" font-weight="{weight}">{text}</text>'
