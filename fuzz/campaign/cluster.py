"""Workers on a Ray cluster. Each is an actor that keeps an ordinary worker process on its node."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, Self

from moecheck.core.case import Case
from moecheck.core.errors import InputError, import_extra
from moecheck.harness.worker import Worker
from moecheck.records.result import Detail, Result

LOCAL = "local"
_ATTEMPTS = 3


@contextlib.contextmanager
def connected(address: str) -> Iterator[dict[str, float]]:
    """Join the cluster at `address`, or start one on this machine. Gives its resources."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray = import_extra("ray", "ray")
    local = {"include_dashboard": False, "object_store_memory": 2**27, "_node_ip_address": "127.0.0.1"}
    try:
        ray.init(address, logging_level="ERROR", log_to_driver=False, **(local if address == LOCAL else {}))
    except (ConnectionError, ValueError) as error:
        raise InputError(f"--ray: cannot join the cluster at {address}: {error}") from error
    try:
        yield ray.cluster_resources()
    finally:
        ray.shutdown()


class _Actor:
    def __init__(self, folder: str, options: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):  # so that a target's relative path holds where the files are shared
            os.chdir(folder)
        self._worker = Worker(**options)

    def start(self) -> dict[str, Any]:
        return self._worker.__enter__().info

    def run(self, case: Case, limit: int | None, margin: float, detail: Detail) -> tuple[Result, dict[str, Any]]:
        return self._worker.run(case, limit, margin, detail), self._worker.info


class RayWorker:
    """The loss of an actor or its node says nothing of the target, so the case runs again on a new one."""

    def __init__(self, gpus: float, **options: Any) -> None:
        self._ray, self._gpus, self._options = import_extra("ray", "ray"), gpus, options
        self._actor: Any = None
        self._killed = False
        self.info: dict[str, Any] = {}

    def __enter__(self) -> Self:
        self._ask(None)
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def kill(self) -> None:
        self._killed = True
        if actor := self._actor:
            self._ray.kill(actor)

    def run(self, case: Case, limit: int | None = None, margin: float = 1, detail: Detail = "cause") -> Result:
        return self._ask((case, limit, margin, detail))

    def _ask(self, arguments: tuple[Any, ...] | None) -> Any:
        ray = self._ray
        for _ in range(_ATTEMPTS):
            if self._killed:
                break
            try:
                if self._actor is None:
                    self._actor = ray.remote(num_cpus=1, num_gpus=self._gpus)(_Actor).remote(os.getcwd(), self._options)
                    self.info = ray.get(self._actor.start.remote())
                if arguments is None:
                    return None
                result, self.info = ray.get(self._actor.run.remote(*arguments))
                return result
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None
            except ray.exceptions.RayError as error:
                self._actor, last = None, str(error).strip().splitlines()[0]
        raise InputError(
            "the campaign was stopped" if self._killed else f"Ray lost a worker {_ATTEMPTS} times running: {last}"
        )
