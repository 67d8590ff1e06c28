"""`ktbench run`: train a grid, then rank it."""

from contextlib import ExitStack
from enum import StrEnum
from typing import Annotated, Literal, cast

import typer

from ktbench.cli import grid_options as options
from ktbench.cli.console import say
from ktbench.cli.input_options import ColumnOption, DatesOption, EncodingOption, reading_options
from ktbench.cli.publish import EntityOption, ProjectOption
from ktbench.reporting.wandb_settings import DEFAULT_PROJECT


class Wandb(StrEnum):
    OFF = "off"
    OFFLINE = "offline"
    ONLINE = "online"


def run(
    benchmark: options.BenchmarkArgument = None,
    data: options.DataOption = None,
    schools: options.SchoolsOption = None,
    strategies: options.StrategiesOption = None,
    model: options.ModelOption = None,
    orders: options.OrdersOption = None,
    folds: options.FoldsOption = None,
    seeds: options.SeedsOption = None,
    epochs: options.EpochsOption = None,
    changes: options.SetOption = None,
    settings_file: options.SettingsOption = None,
    jobs: options.JobsOption = None,
    device: options.DeviceOption = "auto",
    scheduler: options.SchedulerOption = None,
    wandb: Annotated[Wandb, typer.Option(help="Log to Weights & Biases.")] = Wandb.OFF,
    project: ProjectOption = DEFAULT_PROJECT,
    entity: EntityOption = None,
    out: options.OutOption = None,
    column: ColumnOption = None,
    dates: DatesOption = None,
    encoding: EncodingOption = None,
) -> None:
    """Train strategies school after school and rank them. Repeating it resumes."""
    from ktbench.cli.progress import ProgressDisplay
    from ktbench.experiment.benchmark import execute
    from ktbench.experiment.store import load_runs
    from ktbench.reporting.leaderboard import build_leaderboards
    from ktbench.reporting.terminal import print_leaderboards

    settings = options.chosen_settings(
        benchmark,
        data,
        reading_options(column, dates, encoding),
        settings_file,
        options.typed_changes(changes, epochs),
        schools=schools,
        strategies=strategies,
        model=model,
        orders=orders,
        folds=folds,
        seeds=seeds,
    )
    folder = out or options.default_folder(settings.name)
    with ExitStack() as stack:
        publisher = None
        if wandb is not Wandb.OFF:
            from ktbench.reporting.wandb_publish import Publisher

            mode = cast(Literal["offline", "online"], wandb.value)
            publisher = stack.enter_context(Publisher(folder, mode, project, entity))
        with ProgressDisplay(publisher.send) if publisher else ProgressDisplay() as progress:
            runs = execute(
                settings,
                folder,
                jobs=jobs,
                device=device,
                scheduler=scheduler,
                watcher=progress,
                say=say,
            )
        stored = load_runs([folder])
        boards = build_leaderboards(runs)
        print_leaderboards(boards)
        if len(stored) > len(runs):
            say(f"The report and `ktbench leaderboard` also take in the other runs in {folder}.")
            boards = build_leaderboards(stored)

        from ktbench.reporting.report import write_boards

        say(f"Report: {write_boards(boards, folder)}")
        if publisher:
            publisher.send_summary(stored)
    if publisher:
        say(publisher.outcome())
    if all(each.info.failure for each in runs):
        raise typer.Exit(1)
