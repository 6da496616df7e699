"""The comparisons as an SVG bar chart, with a linear scale for each panel."""

from benchmarks.report import COMPARED
from benchmarks.results import Results, label, number

WIDTH, LEFT, LONGEST, LINE = 720, 170, 470, 22


def svg(results: Results) -> str:
    shapes, y = [], 4
    for row, figure, title in COMPARED:
        if not (medians := results.medians(row, figure)):
            continue
        y += LINE + 6
        better = "more" if figure == "rate" else "less"
        shapes.append(f'<text x="12" y="{y}" font-weight="bold">{title} ({better} is better)</text>')
        for target, value in sorted(medians.items(), key=lambda item: item[1], reverse=figure == "rate"):
            y += LINE
            length = LONGEST * value / max(medians.values())
            colour = "#1f6feb" if target.startswith("perdure") else "#9aa4af"
            shapes += [
                f'<text x="{LEFT - 8}" y="{y}" text-anchor="end">{label(target)}</text>',
                f'<rect x="{LEFT}" y="{y - 13}" width="{length:.1f}" height="16" fill="{colour}"/>',
                f'<text x="{LEFT + length + 6:.1f}" y="{y}">{number(value)}</text>',
            ]
        y += 8
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 12}" '
        f'viewBox="0 0 {WIDTH} {y + 12}" role="img" font-family="sans-serif" font-size="13" fill="#1f2328">'
        '<title>Perdure and its peers</title><rect width="100%" height="100%" fill="#fff"/>'
    )
    return "\n".join([head, *shapes, "</svg>\n"])
