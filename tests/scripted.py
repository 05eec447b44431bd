"""Campaigns on a stand-in for the worker, whose results follow from the case alone. They test the bookkeeping."""

from dataclasses import asdict

from moecheck import Supports
from moecheck.fuzz.campaign.account import Account
from moecheck.fuzz.campaign.running import Campaign
from moecheck.fuzz.campaign.settings import Limits, Settings
from moecheck.records.ledger import Ledger
from moecheck.records.result import Result
from moecheck.records.run_folder import Record


def passes(case):
    return Result(case, "pass", budget_used=0.5, seconds=0.2)


def fails_if(**bugs):
    """A case with one bug gets its cause. With several, as from the real oracle, it gets none."""

    def outcome(case):
        hit = [cause for cause, condition in bugs.items() if condition(case)]
        return Result(case, "fail", "wrong", hit[0] if len(hit) == 1 else "", seconds=0.2) if hit else passes(case)

    return outcome


class Scripted:
    def __init__(self, outcome, code):
        self._outcome = outcome
        self.info = {"device": "none", "device_type": "cpu", "memory": 2**32, "versions": {}, "commit": None}
        self.info |= {"supports": asdict(Supports.everything()), "code": code}

    def __enter__(self):
        return self

    def __exit__(self, *_): ...

    def kill(self): ...

    def run(self, case, limit=None, margin=1, detail="cause"):
        return self._outcome(case)


def campaign(folder, outcome=passes, cases=40, workers=1, ledger="", code=None, kernels=(), **settings):
    settings = {"seed": 1, "memory": "4GiB"} | settings
    account = Account(Ledger.parse(ledger), Limits(max_cases=cases, required_kernels=frozenset(kernels)))
    with Record(folder) as record:
        run = Campaign(Settings(**settings), account, record, [Scripted(outcome, code or {}) for _ in range(workers)])
        run.run()
    if run.error:
        raise run.error
    return run
