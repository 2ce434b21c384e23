"""Draws the six workloads."""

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
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
