"""Running tasks on a Dask cluster, with no shared file system."""

import logging
import pickle
import time
import warnings
from concurrent.futures import CancelledError, Future
from typing import Any

import distributed

from ktbench.data.table import ResponseTable
from ktbench.errors import KtbenchError, KtbenchWarning
from ktbench.experiment.workers import Outcome, WorkerLost, Workers, perform

_CONNECT_SECONDS = 10
_RECOUNT_SECONDS = 5


class ClusterWorkers(Workers):
    """The table and each task travel as bytes, which Dask passes on without looking inside."""

    def __init__(self, table: ResponseTable, address: str) -> None:
        super().__init__(table)
        self._address = address
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
        try:
            self._client = distributed.Client(
                address, timeout=_CONNECT_SECONDS, set_as_default=False
            )
        except (OSError, ValueError) as error:
            raise KtbenchError(f"Cannot reach a Dask scheduler at {address}: {error}") from error
        self._executor = self._client.get_executor(pure=False)
        self._counted_at, self._workers = time.monotonic(), len(self._client.nthreads())
        if not self._workers:
            message = f"The scheduler at {address} has no workers yet; waiting for one."
            warnings.warn(message, KtbenchWarning, stacklevel=2)
        # A task rather than scattered data: the scheduler can then redo it for a lost worker.
        with warnings.catch_warnings(action="ignore"):  # that the graph is large
            self._shipped = self._client.submit(pickle.loads, pickle.dumps(table), pure=False)

    def slots(self) -> int:
        if time.monotonic() - self._counted_at > _RECOUNT_SECONDS:
            try:
                self._counted_at, self._workers = time.monotonic(), len(self._client.nthreads())
            except (OSError, AttributeError, RuntimeError) as error:
                raise self._lost_scheduler() from error
        return self._workers + 1

    def submit(self, task: str, *arguments: Any) -> Future[Outcome]:
        if self._client.status != "running":
            raise self._lost_scheduler()
        with warnings.catch_warnings(action="ignore"):
            packed = pickle.dumps((task, arguments))
            return self._executor.submit(_perform_packed, self._shipped, packed)

    def _outcome(self, future: Future[Outcome]) -> Outcome:
        try:
            return pickle.loads(future.result())  # type: ignore[arg-type]
        except distributed.KilledWorker as error:
            raise WorkerLost from error
        except (CancelledError, OSError) as error:
            raise self._lost_scheduler() from error
        except ImportError as error:
            raise KtbenchError(f"A worker lacks a package that it needs: {error}") from error

    def _lost_scheduler(self) -> KtbenchError:
        return KtbenchError(
            f"Lost the scheduler at {self._address}. Finished runs are kept: repeat the command."
        )

    def __exit__(self, *_: object) -> None:
        self._client.close()


def _perform_packed(table: ResponseTable, packed: bytes) -> bytes:
    task, arguments = pickle.loads(packed)
    return pickle.dumps(perform(task, table, arguments))
