"""Draws the README's charts."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks.harness import OURS


def draw(results: dict[str, Any], machine: str, path: Path) -> None:
    """Each workload has its own scale, on which its fastest peer is full width."""
    figure = Figure(figsize=(8, 0.85 * len(results) + 0.5), layout="constrained")
    figure.suptitle(f"Median time, shorter is better. {machine}", fontsize=9)
    panels = figure.subplots(len(results), squeeze=False)[:, 0]
    for panel, (name, result) in zip(panels, results.items(), strict=True):
        peer = min(result["peers_ms"], key=result["peers_ms"].get)
        times = {
            peer: result["peers_ms"][peer],
            OURS: result["ours_ms"],
            "hardware floor": result["floor_ms"],
        }
        bars = panel.barh(
            list(times), list(times.values()), color=["#9aa0a6", "#1a66c2", "#dadce0"]
        )
        panel.bar_label(bars, fmt="%.1f ms", padding=3, fontsize=8)
        panel.set_title(
            f"{name}: {result['ratio']:.1f}x", loc="left", fontsize=9, weight="bold", pad=2
        )
        panel.set(xlim=(0, 1.12 * max(times.values())), xticks=[], frame_on=False)
        panel.tick_params(length=0, labelsize=8)
        panel.invert_yaxis()
    _save(figure, path)


def draw_recall(results: dict[str, Any], machine: str, path: Path) -> None:
    """Of a contender's settings, it joins those that no other beats in both recall and speed."""
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    figure.suptitle(
        f"Top 100 for a batch of 1,000 queries, higher is better. {machine}", fontsize=9
    )
    panels = figure.subplots(1, len(results), squeeze=False, sharey=True)[0]
    colors = {OURS: "#1a66c2", "ScaNN": "#e37400", "Faiss": "#9aa0a6"}
    for panel, (similarity, result) in zip(panels, results.items(), strict=True):
        for name, color in colors.items():
            best: list[tuple[float, float]] = []
            for recall, speed, _ in sorted(result["curves"][name], reverse=True):
                if not best or speed > best[-1][1]:
                    best.append((recall, speed))
            panel.plot(*zip(*best, strict=True), ".-", color=color, label=name)
        title = f"{similarity}, {result['rows'] / 1e6:.1f} million trained rows"
        panel.set_title(title, loc="left", fontsize=9, weight="bold")
        panel.set(xlim=(0.78, 1.005), yscale="log", xlabel="recall")
        panel.yaxis.set_major_formatter("{x:,.0f}")
        panel.grid(color="#eeeeee", which="both")
    panels[0].set_ylabel("queries a second")
    panels[0].legend(fontsize=8)
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
