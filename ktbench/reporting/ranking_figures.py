"""Figures of each strategy's final score: ranking, differences, school orders and cost."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from ktbench.reporting import display
from ktbench.reporting.comparison import FLOOR, Comparison
from ktbench.reporting.leaderboard import BASELINES
from ktbench.reporting.style import GREY, Palette, add_legend, label, panels


def ranking(frame: pd.DataFrame, looks: Palette) -> Figure:
    figure, (axes,), heights = _strategy_rows(frame, 1)
    _intervals(axes, frame, "auroc", heights, looks)
    axes.set_xlabel("Final AUROC, mean over schools, with 95% interval")
    return figure


def differences(frame: pd.DataFrame, looks: Palette) -> Figure | None:
    # The floor lies so far off that it would squeeze the differences that matter.
    frame = frame[frame["strategy"] != FLOOR]
    baselines = [name for name in BASELINES if frame[f"vs_{name}"].notna().any()]
    if not baselines:
        return None
    figure, row, heights = _strategy_rows(frame, len(baselines))
    for axes, baseline in zip(row, baselines, strict=True):
        axes.axvline(0, color=GREY, linewidth=1)
        _intervals(axes, frame, f"vs_{baseline}", heights, looks)
        axes.set_xlabel(f"Final AUROC less {baseline}'s")
    return figure


def orders(frame: pd.DataFrame, comparison: Comparison, looks: Palette) -> Figure | None:
    by_order = scores_by_order(comparison)
    if by_order.shape[1] < 2:
        return None
    frame = frame[frame["strategy"] != FLOOR]
    figure, (axes,), heights = _strategy_rows(frame, 1)
    for name, height in heights.items():
        scores = by_order.loc[name].dropna()
        axes.plot(scores, [height] * len(scores), **looks[name], alpha=0.7, linewidth=0.6)
    axes.set_xlabel("Final AUROC in each school order")
    return figure


def scores_by_order(comparison: Comparison) -> pd.DataFrame:
    """[strategies, orders], on the folds and seeds run in every order, so only the order varies."""
    cells = set(comparison.cells)
    orders = comparison.orders
    complete = {cell for cell in cells if all(cell._replace(order=o) in cells for o in orders)}
    records = [
        (row.name, orders.index(cell.order), row.finished[cell].info.summary()["auroc"])
        for row in comparison.ranked
        for cell in complete
    ]
    scores = pd.DataFrame(records, columns=["name", "order", "auroc"]).astype({"auroc": float})
    return scores.pivot_table("auroc", "name", "order")


def cost(frame: pd.DataFrame, looks: Palette) -> Figure | None:
    frame = frame[frame["strategy"] != FLOOR].dropna(subset="seconds")
    frame = frame.astype({"carried_bytes": float})
    if frame.empty:
        return None
    figure, (time, size) = panels(2, 2, 2.6, sharey=True)
    for record in frame.to_dict("records"):
        look = {**looks[record["strategy"]], "markersize": 7, "clip_on": False}
        time.plot(record["seconds"], record["auroc"], **look)
        size.plot(record["carried_bytes"], record["auroc"], **look)
    time.set(xlabel="Seconds of training per run", ylabel="Final AUROC")
    time.set_xlim(0, 1.05 * frame["seconds"].max() or 1)
    carried = frame["carried_bytes"].fillna(0).to_numpy()
    # Logarithmic, with zero one step before the first power of ten.
    first = np.floor(np.log10(carried[carried > 0].min())) if carried.any() else 3
    last = np.ceil(np.log10(max(carried.max(), 10**first)))
    size.set_xscale("symlog", linthresh=10**first)
    size.set_xticks([0, *10 ** np.arange(first, last + 1)])
    size.xaxis.set_major_formatter(EngFormatter("B"))
    size.set(xlabel="Carried between schools, besides the weights")
    size.set_xlim(-0.2 * 10**first, 1.5 * 10**last)
    for axes in (time, size):
        axes.grid()
    add_legend(figure, looks, list(frame["strategy"]))
    return figure


def _strategy_rows(frame: pd.DataFrame, count: int) -> tuple[Figure, np.ndarray, dict[str, int]]:
    """Axes side by side with a line per strategy, under the leaderboard's headings."""
    labels, heights = [], {}
    for heading, records in display.grouped(frame).items():
        labels.append(heading.upper())
        for record in records:
            heights[record["strategy"]] = len(labels)
            labels.append(label(record["strategy"]))
    figure, row = panels(count, count, 0.22 * len(labels), margin=0.6)
    for axes in row:
        axes.set(ylim=(len(labels) - 0.4, -0.6), yticks=[])
        axes.xaxis.set_major_locator(MaxNLocator(10 // count, steps=[1, 2, 5, 10]))
        axes.spines["left"].set_visible(False)
        axes.grid(axis="x")
    row[0].set_yticks(range(len(labels)), labels)
    row[0].tick_params(axis="y", length=0)
    for height, text in enumerate(row[0].get_yticklabels()):
        if height not in heights.values():
            text.set(color=GREY, size=7.5)
    return figure, row, heights


def _intervals(
    axes: Axes, frame: pd.DataFrame, column: str, heights: dict[str, int], looks: Palette
) -> None:
    for record in frame.to_dict("records"):
        height, look = heights[record["strategy"]], looks[record["strategy"]]
        ends = record[f"{column}_low"], record[f"{column}_high"]
        axes.plot(ends, (height, height), color=look["color"])
        axes.plot(record[column], height, **look, markersize=6)
