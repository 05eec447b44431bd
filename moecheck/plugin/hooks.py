"""What pytest loads in every repository. It imports nothing more until a suite's test runs."""

from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from moecheck.plugin.gathering import Gathering
    from moecheck.plugin.judging import Judge

_JUDGE = pytest.StashKey["Judge"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("moecheck").addoption
    add("--moecheck-report", metavar="DIR", help="keep one run of all suites there, for `moecheck report`")
    add("--moecheck-device", metavar="DEVICE", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--moecheck-memory", metavar="SIZE", help="the memory budget that all workers share, such as 8GiB")
    add("--moecheck-shrink-time", metavar="SECONDS", type=float, default=40, help="for each target's failures")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "moecheck: a test of a moecheck suite")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Controller(config))


@pytest.fixture(scope="session")
def moecheck_judge(request: pytest.FixtureRequest) -> Iterator["Judge"]:
    """The process in which this pytest worker runs targets."""
    from moecheck.plugin.judging import Judge

    with Judge(request.config) as judge:
        request.config.stash[_JUDGE] = judge
        yield judge


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, Any]:
    """Results ride on the test's report, which is all that xdist brings back."""
    report = yield
    if _JUDGE in item.config.stash and (news := item.config.stash[_JUDGE].take_news()):
        report.moecheck = news
    if item.get_closest_marker("moecheck"):
        report.of_moecheck_suite = True
    return report


class _Controller:
    """In the one process that sees every report."""

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._lines = config, list[str]()
        self._gathering: Gathering | None = None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if news := getattr(report, "moecheck", None):
            self._gathered().add(news)
        elif report.failed and hasattr(report, "of_moecheck_suite"):
            self._gathered().gaps.append(f"{report.nodeid} failed with no result.")

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self._config.option.collectonly or not (self._gathering or self._config.getoption("moecheck_report")):
            return
        stopped = exitstatus not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) or bool(session.shouldfail)
        self._lines, sound = self._gathered().finish(
            stopped,
            session.config.getoption("moecheck_shrink_time")
            * (exitstatus != pytest.ExitCode.INTERRUPTED or bool(session.shouldfail)),
        )
        if not sound and exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._lines:
            terminalreporter.section("moecheck")
            terminalreporter.write_line("\n".join(self._lines))

    def _gathered(self) -> "Gathering":
        from moecheck.plugin.gathering import Gathering

        folder = self._config.getoption("moecheck_report")
        self._gathering = self._gathering or Gathering(folder and Path(self._config.invocation_params.dir, folder))
        return self._gathering
