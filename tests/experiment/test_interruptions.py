"""Grids under real processes that are interrupted, killed, doubled or short of disk."""

import contextlib
import os
import resource
import signal
import subprocess

import psutil
import pytest

from ktbench.data.write import write_csv
from tests.grids import (
    LOG,
    QUICK_FLAGS,
    grid,
    puppet_log,
    results,
    stamps,
    start,
    wait_until,
    write_puppet,
)

HUNGRY = """
import sys, time, ktbench

class Hungry(ktbench.Method):
    def before_training_exp(self, strategy, **kwargs):
        if not hasattr(sys, "ballast"):
            sys.ballast = b"x" * 400_000_000
            time.sleep(1.1)  # loky looks at a worker's memory once a second
"""


@pytest.fixture
def strategies(tmp_path):
    """An uninterrupted grid of these lies in tmp_path/whole."""
    names = ["naive", "joint", "replay", f"ewc+{write_puppet(tmp_path)}"]
    grid(tmp_path / "whole", names)
    (tmp_path / "log").write_text("")
    return names


@pytest.fixture
def launch():
    processes = []

    def launch(*arguments, **options):
        processes.append(start(*arguments, **options))
        return processes[-1]

    yield launch
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


@pytest.fixture
def run(tmp_path, strategies, launch):
    write_csv(LOG, tmp_path / "log.csv")
    flags = ["--data", tmp_path / "log.csv", "--folds", 1, "--out", tmp_path / "out", *QUICK_FLAGS]
    flags += ["--strategies", ",".join(strategies)]
    return lambda *more, **options: launch("ktbench", "run", *flags, *more, **options)


def stages(folder):
    return [stage for stage, _ in puppet_log(folder)]


def gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("how", ["ctrl-c", "kill"])
def test_a_stopped_grid_leaves_no_workers_and_resumes_at_its_school(tmp_path, run, strategies, how):
    (tmp_path / "wait-2").touch()
    # A shell's background job ignores Ctrl-C, and so would its children.
    command = run("--jobs", 2, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    wait_until(lambda: 2 in stages(tmp_path) and stamps(tmp_path / "out"))
    family = psutil.Process(command.pid).children(recursive=True)
    if how == "kill":
        command.kill()
    else:
        os.killpg(command.pid, signal.SIGINT)
    _, errors = command.communicate(timeout=60)
    wait_until(lambda: all(map(gone, family)), 60)
    if how == "ctrl-c":
        assert command.returncode == 130 and "Traceback" not in errors
    kept = stamps(tmp_path / "out")
    (tmp_path / "wait-2").unlink()
    grid(tmp_path / "out", strategies)
    assert stages(tmp_path) == [0, 1, 2, 2]
    assert kept.items() <= stamps(tmp_path / "out").items()
    assert results(tmp_path / "out") == results(tmp_path / "whole")
    assert not list(tmp_path.glob("out/checkpoints/*.safetensors"))


def test_a_dead_worker_costs_one_school_and_jobs_change_no_result(tmp_path, run):
    (tmp_path / "die-1").touch()
    command = run("--jobs", 2)
    table, errors = command.communicate(timeout=300)
    assert command.returncode == 0 and "running-average" in table
    warned = [line for line in errors.splitlines() if "warn" in line.lower()]
    assert warned == ["Warning: A worker died; its run is retried."]
    assert stages(tmp_path) == [0, 1, 1, 2]
    assert results(tmp_path / "out") == results(tmp_path / "whole")


def test_a_worker_whose_memory_grows_keeps_its_data(tmp_path, recwarn):
    (tmp_path / "hungry.py").write_text(HUNGRY)
    board = grid(tmp_path, [str(tmp_path / "hungry.py")], folds=2, jobs=2)
    assert board.set_index("strategy").loc["hungry", "runs"] == 2
    assert not [each for each in recwarn if "worker" in str(each.message)]


def test_two_commands_share_one_folder(tmp_path, run):
    (tmp_path / "wait-0").touch()
    commands = [run("--jobs", 1) for _ in range(2)]
    wait_until(lambda: stages(tmp_path) == [0, 0])
    (tmp_path / "wait-0").unlink()
    for command in commands:
        _, errors = command.communicate(timeout=300)
        assert command.returncode == 0, errors
    assert results(tmp_path / "out") == results(tmp_path / "whole")


def test_a_disk_that_takes_no_more_gives_one_message_and_loses_nothing(tmp_path, run, strategies):
    grid(tmp_path / "out", ["naive"])
    kept = stamps(tmp_path / "out")
    command = run(
        "--jobs", 1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096,) * 2)
    )
    _, errors = command.communicate(timeout=300)
    assert command.returncode == 2 and "Error: Cannot write" in errors and "Traceback" not in errors
    assert stamps(tmp_path / "out") == kept and not list(tmp_path.glob("out/*/.*.partial"))
    grid(tmp_path / "out", strategies)
    assert results(tmp_path / "out") == results(tmp_path / "whole")


def test_a_dask_cluster_that_loses_a_worker_gives_the_local_result(tmp_path, run, launch):
    distributed = pytest.importorskip("distributed")
    here = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=0, **here) as cluster, cluster.get_client() as client:
        for _ in range(2):
            launch(
                *("dask", "worker", cluster.scheduler_address, "--nthreads", 1, "--no-nanny"),
                *("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"),
                cwd=tmp_path,
                stderr=subprocess.DEVNULL,
            )
        client.wait_for_workers(2, timeout=120)
        (tmp_path / "wait-1").touch()
        command = run("--scheduler", cluster.scheduler_address)
        wait_until(lambda: 1 in stages(tmp_path))
        # The workers never needed the user's files.
        for name in ("puppet.py", "log.csv"):
            (tmp_path / name).unlink()
        os.kill(puppet_log(tmp_path)[-1][1], signal.SIGKILL)
        (tmp_path / "wait-1").unlink()
        _, errors = command.communicate(timeout=300)
    assert command.returncode == 0, errors
    # Dask may also redo the first school, if the lost worker still held that result.
    assert [stage for stage in stages(tmp_path) if stage] == [1, 1, 2]
    assert results(tmp_path / "out") == results(tmp_path / "whole")
