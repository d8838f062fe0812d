"""Draws docs/performance.svg from the first table of docs/performance.md."""

from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"
# The table's column behind each bar, with its colour.
BARS = {"The default request": "#2563eb", "Plain": "#0d9488", "llama.cpp": "#9ca3af"}
LEFT, SPAN, PITCH = 190, 340, 18


def table() -> list[dict[str, str]]:
    """The rows that have a figure for llama.cpp."""
    block = next(part for part in (DOCS / "performance.md").read_text().split("\n\n") if part.startswith("|"))
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in block.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows if row[-1]]


def text(x: float, y: float, words: str) -> str:
    return f'<text x="{x:.0f}" y="{y + 12:.0f}">{words}</text>'


def main() -> None:
    parts = [text(10, 8, "Tokens a second on one H100, with random weights. Each group has its own scale.")]
    for index, (name, colour) in enumerate(BARS.items()):
        x = 10 + 150 * index
        parts += [f'<rect x="{x}" y="33" width="12" height="12" fill="{colour}"/>', text(x + 18, 32, name)]
    y = 64
    for row in table():
        parts.append(text(10, y, f"Batch {row['Sequences']}, depth {row['Depth']}"))
        rates = {name: int(row[name].replace(",", "")) for name in BARS if row[name]}
        for name, rate in rates.items():
            width = SPAN * rate / max(rates.values())
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{width:.0f}" height="{PITCH - 3}" fill="{BARS[name]}"/>')
            parts.append(text(LEFT + width + 6, y, row[name]))
            y += PITCH
        y += 12
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="600" height="{y}" font-family="sans-serif" font-size="13">'
    )
    background = '<rect width="100%" height="100%" fill="white"/>'
    (DOCS / "performance.svg").write_text("\n".join([opening, background, *parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
