"""A campaign on the screen: live on a terminal, and as plain lines anywhere else."""

from typing import Any, Self

from rich.live import Live

from moecheck.cli.display import console, plain, say, show_finding, show_target, show_verdict
from moecheck.fuzz.campaign.account import Account
from moecheck.fuzz.campaign.running import Campaign
from moecheck.records.run_folder import Record
from moecheck.system.host import format_bytes

_MOST_LISTED = 8


class Progress:
    def __init__(self) -> None:
        self._live = Live(console=console, auto_refresh=False, transient=True) if console.is_terminal else None
        self._introduced, self._next_line = False, 10.0

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def news(self, line: str) -> None:
        say(line, "yellow")

    def update(self, campaign: Campaign, workers: int) -> None:
        scheduler, account, seconds = campaign.scheduler, campaign.account, campaign.seconds
        if scheduler and not self._introduced:
            self._introduced = True
            facts, how = campaign.facts, "steered" if campaign.settings.steer else "not steered"
            show_target(facts["target"], facts)
            say(f"record    {campaign.record.folder}")
            say(f"search    seed {facts['seed']}, {how}, {scheduler.size} sizes")
            say(f"workers   {workers}, with {format_bytes(scheduler.limit)} for their cases")
            if campaign.settings.memory and scheduler.process_bytes > scheduler.budget - scheduler.limit:
                idle = format_bytes(scheduler.process_bytes)
                say(f"The idle workers take about {idle}, so the total may exceed --memory.", "yellow")
        state = f"{account.tally}; findings: {len(account.findings.found)}" if scheduler else "starting workers"
        line = f"{int(seconds) // 60:4}:{int(seconds) % 60:02}  {state}"
        if self._live:
            self._live.update(plain(line), refresh=True)
        elif seconds >= self._next_line:
            self._next_line += min(300, max(10, seconds / 4))
            say(line)


def show_account(account: Account, record: Record, facts: dict[str, Any], rate: float | None = None) -> None:
    """`rate` is the number of cases judged a minute."""
    tally, coverage = account.tally, account.coverage.summary()
    say()
    for finding in account.findings.found:
        show_finding(facts["target"], finding, record.failure_path(finding))
    compiling = f"; {tally.compile_seconds / tally.seconds:.0%} of the time compiling" if tally.compile_seconds else ""
    say(f"judged    {tally.judged} cases" + (f", {rate:.0f} a minute" if rate is not None else "") + compiling)
    if tally.sampled:
        say(f"sampled   {tally.sampled} of them were too large to judge on every token")
    say(f"memory    the largest case took {format_bytes(tally.peak_bytes)}")
    if tally.leaks:
        say(f"leaks     {tally.leaks} times a worker was replaced for holding on to memory", "yellow")
    say("kernels   " + (", ".join(f"{name} ×{n}" for name, n in tally.kernels.most_common()) or "no Triton kernel ran"))
    say(f"coverage  {coverage['pairs_judged']} of {coverage['pairs_possible']} pairs of features")
    for label, names in (("never reached", coverage["never_reached"]), ("never together", coverage["never_together"])):
        if names:
            more = f"; {len(names) - _MOST_LISTED} more in run.json" if len(names) > _MOST_LISTED else ""
            say(f"  {label}: {'; '.join(names[:_MOST_LISTED])}{more}")
    for entry in account.ledger.entries:
        state = (
            f"{tally.known[entry.name]} failures"
            if entry not in account.ledger.unsettled()
            else "not reached enough to tell"
        )
        say(f"known     {entry.name}: {state}" + f" ({entry.link})" * (entry.link != entry.name))
    show_verdict(tally, account.exit_status, facts["target"], facts, [*account.complaints(), *tally.notes()])
