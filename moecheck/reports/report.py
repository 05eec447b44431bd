"""A report, and its formats."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moecheck.reports.comparison import compare
from moecheck.reports.failures import failures
from moecheck.reports.junit import junit
from moecheck.reports.markdown import markdown
from moecheck.reports.page import page
from moecheck.reports.rows import Run, uncollected
from moecheck.reports.summary import summarize
from moecheck.reports.tolerances import present_tolerances, recorded_tolerances
from moecheck.reports.trials import Trials


@dataclass(frozen=True)
class Report:
    run: Run
    data: dict[str, Any]  # as schema.json describes it

    @classmethod
    def of(
        cls,
        folder: Path | str,
        baseline: Path | str | None = None,
        atol: float | None = None,
        rtol: float | None = None,
        planted: bool = True,
    ) -> "Report":
        """`atol` and `rtol` are the user's present ones. `planted` tries faults against them, which needs torch."""
        present = present_tolerances(atol, rtol)
        with (
            uncollected(),
            ThreadPoolExecutor(1) as beside,
            Trials() if planted else contextlib.nullcontext() as trials,
        ):
            run = Run.read(Path(folder))
            tolerances = beside.submit(recorded_tolerances, run.rows, present, trials)  # which mostly waits
            comparison, found = (None, failures(run)) if baseline is None else compare(run, Run.read(Path(baseline)))
            data = summarize(run) | {"failures": found, "comparison": comparison}
            return cls(run, data | {"tolerances": tolerances.result()})

    def markdown(self) -> str:
        return markdown(self.data)

    def html(self) -> str:
        return page(self.data, self.run)

    def json(self) -> str:
        return json.dumps(self.data, indent=2) + "\n"

    def junit(self) -> str:
        return junit(self.data, self.run)
