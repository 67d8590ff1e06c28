"""Leaderboards from the runs that a team has published to a W&B project."""

import json
import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing

import pandas as pd

from ktbench.errors import KtbenchError, KtbenchWarning
from ktbench.reporting.comparison import compare
from ktbench.reporting.leaderboard import BASELINES, COLUMNS, Leaderboard, described, marked_setup
from ktbench.reporting.notes import comparison_notes, split_notes, troubles
from ktbench.reporting.wandb.client import Client
from ktbench.reporting.wandb.content import EXTRA, FLOOR_PREFIX, summary_covers
from ktbench.reporting.wandb.settings import FORMAT, Flat, check_destination
from ktbench.results.record import Run, RunInfo, Setup
from ktbench.text import counted

_NO_INTERVALS = (
    "Intervals, the share of the gap closed and any audit's results are missing: they need each "
    "student's predictions, which are never uploaded, and no published summary covers exactly "
    "these runs. To get them, put the runs in one result folder and repeat `ktbench publish`."
)
# By id, a run without its stages, and its scores.
_Results = dict[str, tuple[RunInfo, dict[str, float]]]
# By what it covers, a leaderboard's rows and notes.
_Summaries = dict[frozenset[str], tuple[pd.DataFrame, list[str]]]


def published_leaderboards(address: str) -> list[Leaderboard]:
    """One board for each group of comparable runs at `wandb://ENTITY/PROJECT`."""
    if not (parts := re.fullmatch(r"wandb://([^/]+)/([^/]+)/?", address)):
        raise KtbenchError(f"{address!r} is not a W&B address. Write wandb://ENTITY/PROJECT.")
    entity, project = parts.groups()
    check_destination(project, entity)
    try:
        with closing(Client(project, entity)) as client:
            *_, uploads = map(client.call, ("address", "refresh", "read"))
    except KtbenchError as error:
        raise KtbenchError(f"Cannot read {address}. {error}") from None
    if boards := rank_uploads(uploads):
        return boards
    raise KtbenchError(
        f"No ktbench runs at {address}. Check the names and that your login may see the project, "
        "or send results there with `ktbench publish`. W&B can take minutes to list new runs."
    )


def rank_uploads(uploads: Sequence[Flat]) -> list[Leaderboard]:
    """From the `config` and `summary` of ktbench's W&B runs, oldest first."""
    by_setup: dict[str, _Results] = defaultdict(dict)
    summaries: _Summaries = {}
    unreadable = 0
    for config, summary in ((each["config"], each["summary"]) for each in uploads):
        try:
            if config["format"] > FORMAT:
                raise ValueError("a newer format")
            if config["kind"] == "summary":
                record, covers = json.loads(summary["record"]), summary["covers"]
                scored = frozenset(each for each in covers.split() if not each.startswith(EXTRA))
                if scored not in summaries or EXTRA in covers:
                    rows = pd.DataFrame(record["rows"]).set_index("strategy_key", drop=False)
                    summaries[scored] = rows, list(record["notes"])
            elif config["kind"] == "run":
                info, scores = _result(summary)
                group = by_setup[info.setup.key]
                if info.id not in group or group[info.id][0].failure is not None:
                    group[info.id] = info, scores
        except (KeyError, TypeError, ValueError):
            unreadable += 1
    if unreadable:
        message = (
            f"Left out {counted(unreadable, 'W&B run')} that a newer ktbench published or that "
            "someone edited. Upgrade ktbench, or delete them and publish again."
        )
        warnings.warn(message, KtbenchWarning, stacklevel=2)
    setups = [next(iter(group.values()))[0].setup for group in by_setup.values()]
    boards = [_board(group, summaries, setups) for group in by_setup.values()]
    return sorted(boards, key=lambda board: (board.benchmark, board.setup.model, board.setup.key))


def _result(summary: Flat) -> tuple[RunInfo, dict[str, float]]:
    info = RunInfo.model_validate_json(summary["record"])
    known = (name for name in summary if name.removeprefix(FLOOR_PREFIX) in COLUMNS)
    scores = {name: float(summary[name]) for name in known if summary[name] is not None}
    if info.failure is None and "log_loss" not in scores:
        raise ValueError("a finished run without scores")
    return info, scores


def _board(results: _Results, summaries: _Summaries, setups: list[Setup]) -> Leaderboard:
    infos = [info for info, _ in results.values()]
    setup, comparison = marked_setup(infos), compare([Run(info, {}) for info in infos])
    benchmark = ", ".join(sorted({info.benchmark for info in infos}))
    notes = split_notes(setup, setups)
    records = {row: described(setup, row) for row in comparison.rows}
    if summary := summaries.get(frozenset(summary_covers(results.values()))):
        # A summary of format 1 lacks some of these columns.
        columns = pd.DataFrame(records.values()).set_index("strategy_key")
        frame = summary[0].join(columns[columns.columns.difference(summary[0].columns)])
        return Leaderboard(setup, benchmark, frame.reset_index(drop=True), notes + summary[1])

    for row, record in records.items():
        # The floor depends on the fold alone, so the runs of every ranked row carry it.
        holders = [each for each in comparison.ranked if each is not row] if row.is_floor else [row]
        runs = [results[run.info.id][1] for each in holders for run in each.compared]
        frame = pd.DataFrame(runs, dtype=float)
        if row.is_floor:
            frame = frame.filter(like=FLOOR_PREFIX).rename(columns=lambda n: n[len(FLOOR_PREFIX) :])
            frame = frame.assign(carried_bytes=0, seconds=0.0, responses_seen=0)
        frame = frame.reindex(columns=frame.columns.union(["auroc", "carried_bytes"]))
        record |= frame.mean().to_dict() | {"carried_bytes": frame["carried_bytes"].max()}
        record |= {"remark": " ".join(troubles(row)) or None, "reference": None}
    for label in BASELINES:
        if baseline := comparison.baseline(label):
            for row in set(comparison.ranked) - {baseline}:
                records[row][f"vs_{label}"] = records[row]["auroc"] - records[baseline]["auroc"]
    notes += [n for n in comparison_notes(setup, comparison) if not n.startswith("Intervals ")]
    return Leaderboard(setup, benchmark, pd.DataFrame(records.values()), [*notes, _NO_INTERVALS])
