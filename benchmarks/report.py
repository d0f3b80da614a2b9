"""Turns saved results into the tables and the chart of docs/performance.md.

`python -m benchmarks.report results.json` rewrites both. It needs matplotlib, and no GPU.
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

Row = dict[str, Any]
DOCS = Path(__file__).parents[1] / "docs"


def score(row: Row) -> float:
    """What the row's `must` and `goal` measure."""
    match row["target"]:
        case "extra":
            return row["ours"] - row["xla"]
        case "flat":
            return row["ours"] / row["xla"]
        case "deterministic":
            return row["deterministic"] / row["ours"]
    return min(row[peer] for peer in ("xla", "torch") if peer in row) / row["ours"]


def _verdict(row: Row) -> str:
    if row["target"] in ("extra", "flat"):
        return "yes" if score(row) <= row["must"] else "**no**"
    if score(row) < row["must"]:
        return "**no**"
    return "goal" if row["goal"] and score(row) >= row["goal"] else "must"


def _table(header: str, lines: list[list[Any]]) -> str:
    rule = "|".join("---" for _ in header.split("|"))
    body = [f"| {' | '.join(map(str, line))} |" for line in lines]
    return "\n".join([f"| {header} |", f"|{rule}|", *body]) if lines else ""


def _large_line(row: Row, bandwidth: float) -> list[Any]:
    mark = "†" if row["clock"] == "device" else ""
    ratio = f"**{score(row):.2f}**"
    if row["target"] == "deterministic":
        ratio += f" over {row['deterministic']:,.0f}‡"
    return [
        *(row["name"], row["description"], f"{row['ours']:,.0f}{mark}", f"{row['xla']:,.0f}{mark}"),
        f"{row['torch']:,.0f}" if "torch" in row else "",
        *(ratio, f"{row['must']:g}", f"{row['goal']:g}" if row["goal"] else "", _verdict(row)),
        f"{row['our_temporary'] / 1e6:,.0f} / {row['xla_temporary'] / 1e6:,.0f}",
        f"{row['bytes'] / row['ours'] / bandwidth:.0%}",
    ]


def _small_line(row: Row, bandwidth: float) -> list[Any]:
    result = f"+{score(row):.0f}" if row["target"] == "extra" else f"{score(row):.2f}"
    return [
        *(row["description"], f"{row['ours']:.0f}", f"{row['xla']:.0f}", f"**{result}**"),
        *(f"{row['must']:g}", _verdict(row), f"{row['our_temporary'] / 1e6:.1f}"),
        f"{row['bytes'] / row['ours'] / bandwidth:.0%}",
    ]


def tables(results: dict[str, Any]) -> str:
    bandwidth = results["bandwidth"]

    def table(header: str, line: Any, *targets: str) -> str:
        rows = [row for row in results["rows"] if row["target"] in targets]
        return _table(header, [line(row, bandwidth) for row in rows])

    large = "Row | Call | jaxops | XLA | PyTorch | Ratio | Must | Goal | Met | Temp. MB, ours / XLA"
    small = "At most | Met | Temp. MB | Bandwidth"
    parts = [
        f"{results['device']}, {results['versions']}. A copy moves {bandwidth / 1e6:.2f} TB/s. "
        "Times are in microseconds.",
        table(f"{large} | Bandwidth", _large_line, "ratio", "deterministic"),
        table(f"Small call | jaxops† | XLA† | Difference | {small}", _small_line, "extra"),
        table(f"Batched call | `vmap`† | One flat call† | Ratio | {small}", _small_line, "flat"),
    ]
    return "\n\n".join(filter(None, parts))


def draw_chart(results: dict[str, Any], path: Path) -> None:
    import matplotlib.pyplot as plt

    rows = [row for row in results["rows"] if row["target"] in ("ratio", "deterministic")][::-1]
    ratios = [score({**row, "target": "ratio"}) for row in rows]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jaxops", "font.size": 9})
    figure, axes = plt.subplots(figsize=(9, 0.25 * len(rows) + 0.9), layout="constrained")
    colors = ["#2a6fbb" if ratio >= 1 else "#c2552b" for ratio in ratios]
    bars = axes.barh([f"{row['description']}  {row['name']}" for row in rows], ratios, color=colors)
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.08, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"Speed-up over the faster of XLA and PyTorch\n{results['device']}")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    results, page = json.loads(Path(sys.argv[1]).read_text()), DOCS / "performance.md"
    between_markers = r"(?s)(?<=<!-- tables -->\n).*(?=<!-- end of tables -->)"
    text = re.sub(between_markers, lambda _: f"{tables(results)}\n", page.read_text("utf-8"))
    page.write_text(text, "utf-8")
    draw_chart(results, DOCS / "performance.svg")


if __name__ == "__main__":
    main()
