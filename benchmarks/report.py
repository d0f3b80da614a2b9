"""Turns saved results into the tables and the charts of docs/performance/.

`python -m benchmarks.report results.json` rewrites both, in the sections that the file has rows
for. It needs matplotlib, and no GPU. The ranges in docs/performance.md and README.md are left
to be updated by hand.
"""

import itertools
import json
import math
import sys
from pathlib import Path
from typing import Any

Row = dict[str, Any]
PAGES = Path(__file__).parents[1] / "docs" / "performance"
_UPPER_LIMITS = ("extra", "flat", "plain")
_TARGETS = ("Must", "Goal", "Met", "At most")
_WITH_CHART = ("rows", "broadcast", "recurrent", "graphs", "training")


def score(row: Row) -> float:
    """What the row's `must` and `goal` measure."""
    match row["target"]:
        case "extra":
            return row["ours"] - row["xla"]
        case "flat" | "plain":
            return row["ours"] / row["xla"]
        case "xla":
            return row["xla"] / row["ours"]
        case "deterministic":
            return row["deterministic"] / row["ours"]
    return min(row[peer] for peer in ("xla", "torch") if peer in row) / row["ours"]


def _keeps_memory_promise(row: Row) -> bool:
    """That of `accelerate`, with the gradient and without."""
    return all(
        row[f"our_{key}"] <= max(1.5 * row[f"xla_{key}"], row[f"xla_{key}"] + 256e6)
        for key in ("temporary", "forward_temporary")
    )


def _verdict(row: Row) -> str:
    if "our_forward_temporary" in row and not _keeps_memory_promise(row):
        return "**no**: memory"
    if row["target"] in _UPPER_LIMITS:
        is_near = row["target"] == "plain" and row["ours"] - row["xla"] <= 50
        return "yes" if score(row) <= row["must"] or is_near else "**no**"
    if score(row) < row["must"] or (
        row["section"] == "training" and row.get("torch", math.inf) < row["ours"]
    ):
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
    result = f"{score(row):+.0f}" if row["target"] == "extra" else f"{score(row):.2f}"
    return [
        *(row["description"], f"{row['ours']:.0f}", f"{row['xla']:.0f}", f"**{result}**"),
        *(f"{row['must']:g}", _verdict(row), f"{row['our_temporary'] / 1e6:.1f}"),
        f"{row['bytes'] / row['ours'] / bandwidth:.0%}",
    ]


def _recurrent_line(row: Row, bandwidth: float) -> list[Any]:
    name, description, ours, scan, cudnn, ratio, *targets, _ = _large_line(row, bandwidth)
    ratio += " over scan" * (row["target"] == "xla")
    return [name, description, row["path"], ours, scan, cudnn, ratio, *targets]


def _xla_line(row: Row, bandwidth: float) -> list[Any]:
    line = _large_line(row, bandwidth)
    return line[:4] + line[5:]


def _public_shape_line(row: Row, bandwidth: float) -> list[Any]:
    ours = row["our_forward_temporary"] / 1e6
    plain = row["xla_forward_temporary"] / 1e6
    return [*_xla_line(row, bandwidth)[:-1], f"{ours:,.0f} / {plain:,.0f}"]


def _loop_line(row: Row, bandwidth: float) -> list[Any]:
    line = _large_line(row, bandwidth)[:-1]
    return [*line[:4], f"{row['cpu']:,.0f}", *line[4:]]


def _cpu_line(row: Row, bandwidth: float) -> list[Any]:
    ours, peers = row["ours"], (row["xla"], row.get("torch", math.inf))
    is_met = score(row) >= row["must"] and peers[1] / ours >= row["must_over_torch"]
    verdict = "**no**" if not is_met else "goal" if ours < min(peers) else "must"
    return [
        row["name"],
        *(f"{t:,.0f}" if t < math.inf else "" for t in (ours, *peers)),
        *(f"{t / ours:.2f}" if t < math.inf else "" for t in peers),
        verdict,
    ]


def _scaling_line(row: Row, bandwidth: float) -> list[Any]:
    times, sizes = (row["base"], row["ours"]), (row["base_temporary"], row["our_temporary"])
    return [
        *(row["name"], row["description"], *(f"{time:,.0f}" for time in times)),
        f"**{times[1] / times[0]:.2f}**",
        *(f"{size / 1e6:,.1f}" for size in sizes),
        f"{sizes[1] / sizes[0]:.2f}" if sizes[0] else "",
    ]


def sections(results: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The results, by the part of the manual that shows them."""
    rows: dict[str, list[Row]] = {}
    for row in results["rows"]:
        rows.setdefault(row["section"], []).append(row)
    return {name: {**results, "rows": section_rows} for name, section_rows in rows.items()}


def tables(section: str, results: dict[str, Any]) -> str:
    bandwidth = results["bandwidth"]

    def table(header: str, line: Any, *targets: str) -> str:
        rows = [row for row in results["rows"] if row["target"] in targets]
        return _table(header, [line(row, bandwidth) for row in rows])

    machine = f"{results['device']}, {results['versions']}. Times are in microseconds."
    verdict = "Ratio | Must | Goal | Met | Temp. MB, ours /"
    if section == "recurrent":
        header = f"Row | Time x batch x hidden | Path | jaxops | scan | cuDNN | {verdict} scan"
        return f"{machine}\n\n{table(header, _recurrent_line, 'ratio', 'xla')}"
    if section in ("policies", "scans"):
        shape = "Time x batch x hidden" if section == "policies" else "Batch x time x channels"
        header = f"Row | {shape} | jaxops | XLA | {verdict} XLA" + " | Bandwidth" * (
            section == "scans"
        )
        count = header.count("|") + 1
        return f"{machine}\n\n{table(header, lambda *line: _xla_line(*line)[:count], 'ratio')}"
    if section == "programs":
        header = f"Row | Program | `accelerate` | As it stands | {verdict} XLA"
        rows = table(header, lambda *line: _xla_line(*line)[:-1], "ratio", "deterministic")
        return f"{machine}\n\n{rows}"
    if section in ("public shapes", "sums"):
        header = f"Row | Program | `accelerate` | As it stands | {verdict} XLA | Without gradient"
        return f"{machine}\n\n{table(header, _public_shape_line, 'ratio')}"
    if section == "loops":
        header = f"Row | Loop | `accelerate` | XLA | XLA on the CPU | PyTorch | {verdict} XLA"
        return f"{machine}\n\n{table(header, _loop_line, 'ratio')}"
    if section == "cells":
        parts = [
            table(
                f"Row | Time x batch x hidden | jaxops | {peer} | {verdict} {peer}",
                lambda *line: _xla_line(*line)[:-1],
                target,
            )
            for peer, target in [("scan", "ratio"), ("`lstm`", "xla")]
        ]
        return "\n\n".join([machine, *parts])
    if section == "cpu":
        header = "Row | jaxops | XLA | PyTorch | Over XLA | Over PyTorch | Met"
        mean = f"Geometric mean over the faster peer, B, I and R rows: **{results['mean']:.2f}**."
        return f"{machine}\n\n{table(header, _cpu_line, 'xla')}\n\n{mean}"
    if section == "scaling":
        growth = "Call | Ten times the | 1x | 10x | Ratio | Temp. MB, 1x | 10x | Ratio"
        skew = "Call at 10x | Skew | Even | Skewed | Ratio | Temp. MB, even | Skewed | Ratio"
        parts = [table(growth, _scaling_line, "growth"), table(skew, _scaling_line, "skew")]
        return "\n\n".join([machine, *parts])
    if section == "lazy":
        header = "Step | `lazy` | Its twin | Ratio | At most | Met | Temp. MB"
        return f"{machine}\n\n{table(header, lambda *line: _small_line(*line)[:-1], 'flat')}"
    if section == "training":
        header = f"Row | Step | jaxops | XLA or Flax | PyTorch | {verdict} XLA"
        scaling = "Step | jaxops† | Its twin† | Ratio | At most | Met | Temp. MB"
        steps = table(header, lambda *line: _large_line(*line)[:-1], "ratio", "xla")
        sizes = table(scaling, lambda *line: _small_line(*line)[:-1], "flat")
        return f"{machine}\n\n{steps}\n\n{sizes}"
    if section == "graphs":
        header = f"Row | Nodes x edges x width | jaxops | XLA | PyTorch | {verdict} XLA"
        plain = "Step | Plain ids | `Groups` | Ratio | At most, or 50 us | Met | Temp. MB"
        steps = table(header, lambda *line: _large_line(*line)[:-1], "ratio")
        with_plain_ids = table(plain, lambda *line: _small_line(*line)[:-1], "plain")
        return f"{machine}\n\n{steps}\n\n{with_plain_ids}"
    large = f"Row | Call | jaxops | XLA | PyTorch | {verdict} XLA | Bandwidth"
    small = "At most | Met | Temp. MB | Bandwidth"
    parts = [
        f"{machine} A copy moves {bandwidth / 1e6:.2f} TB/s.",
        table(large, _large_line, "ratio", "xla", "deterministic"),
        table(f"Small call | jaxops† | XLA† | Difference | {small}", _small_line, "extra"),
        table(f"Batched call | `vmap`† | One flat call† | Ratio | {small}", _small_line, "flat"),
    ]
    return "\n\n".join(filter(None, parts))


def without_targets(page: str) -> str:
    """The manual shows figures. What a row must reach is printed by a run."""
    lines, kept = [], list[bool]()
    for line in page.split("\n"):
        cells = line.split("|")[1:-1] if line.startswith("|") else []
        kept = (kept or [not cell.strip().startswith(_TARGETS) for cell in cells]) if cells else []
        lines.append("|".join(["", *itertools.compress(cells, kept), ""]) if cells else line)
    return "\n".join(lines)


def draw_chart(section: str, results: dict[str, Any]) -> None:
    import matplotlib.pyplot as plt

    rows = [row for row in results["rows"] if row["target"] not in _UPPER_LIMITS][::-1]
    ratios = [score({**row, "target": "ratio"}) for row in rows]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jaxops", "font.size": 9})
    figure, axes = plt.subplots(figsize=(9, 0.25 * len(rows) + 0.9), layout="constrained")
    colors = ["#2a6fbb" if ratio >= 1 else "#c2552b" for ratio in ratios]
    bars = axes.barh([f"{row['description']}  {row['name']}" for row in rows], ratios, color=colors)
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.08, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    peers = "lax.scan and cuDNN" if section == "recurrent" else "XLA and PyTorch"
    axes.set_xlabel(f"Speed-up over the faster of {peers}\n{results['device']}")
    figure.savefig(PAGES / f"{section}.svg", metadata={"Date": None, "Creator": None})


def write_tables(section: str, text: str) -> None:
    """Replaces what stands between the section's markers, on whichever page has them."""
    start, end = f"<!-- {section} -->\n", f"<!-- end of {section} -->"
    pages = [page for page in PAGES.glob("*.md") if start in page.read_text("utf-8")]
    if len(pages) != 1:
        sys.exit(f"One page of {PAGES} must hold {start.strip()}, but {len(pages)} do.")
    before, rest = pages[0].read_text("utf-8").split(start)
    _, after = rest.split(end)
    pages[0].write_text(f"{before}{start}{text}\n{end}{after}", "utf-8")


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    for section, results in sections(json.loads(Path(sys.argv[1]).read_text())).items():
        write_tables(section, without_targets(tables(section, results)))
        if section in _WITH_CHART:
            draw_chart(section, results)


if __name__ == "__main__":
    main()
