"""A leaderboard's figures, saved as PNG and PDF."""

from collections.abc import Iterator
from pathlib import Path

from matplotlib.figure import Figure

from ktbench.reporting import display, ranking_figures, stream_figures
from ktbench.reporting.calibration import calibration
from ktbench.reporting.leaderboard import Leaderboard
from ktbench.reporting.style import Palette, palette, save_figure, styled

FIGURE_NAMES = (
    *("ranking", "differences", "matrices", "streams"),
    *("stability_plasticity", "orders", "calibration", "cost"),
)


def save_figures(board: Leaderboard, folder: Path, looks: Palette | None = None) -> dict[str, Path]:
    """Save into `folder` each figure that the results allow, and return the PNG paths by name."""
    looks = looks or palette(board.frame["strategy"])
    cautions = display.cautions(board.setup.data)
    with styled():
        return {
            name: save_figure(figure, Path(folder), name, cautions)
            for name, figure in _draw(board, looks)
            if figure
        }


def _draw(board: Leaderboard, looks: Palette) -> Iterator[tuple[str, Figure | None]]:
    frame = board.frame.dropna(subset="auroc")
    if frame.empty:
        return
    yield "ranking", ranking_figures.ranking(frame, looks)
    yield "differences", ranking_figures.differences(frame, looks)
    yield "cost", ranking_figures.cost(frame, looks)
    if board.comparison is None:
        return
    rows = board.ranked_rows()
    order = stream_figures.shown_order(board.comparison)
    yield "matrices", stream_figures.matrices(rows, order)
    yield "streams", stream_figures.streams(rows, order, looks) if len(order) > 1 else None
    yield "stability_plasticity", stream_figures.stability_plasticity(frame, rows, looks)
    yield "orders", ranking_figures.orders(frame, board.comparison, looks)
    yield "calibration", calibration(rows, looks)
