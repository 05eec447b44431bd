"""A finding as the draft of a bug report, in Markdown."""

import json
import shlex
from collections.abc import Sequence
from typing import Any

from moecheck.records.finding import Finding
from moecheck.records.ledger import Entry
from moecheck.reports.blocks import Block, Code, Heading, Items, Listing, Paragraph, Strong, Text
from moecheck.reports.markdown import as_markdown


def draft(finding: Finding, target: str, facts: dict[str, Any], known: Entry | None, script: Sequence[Block]) -> str:
    """`facts` are the run's, and `script` says what became of the script."""
    result = finding.result
    title = known.name if known else finding.condition or result.signature or "a wrong result"
    versions = facts.get("versions") if isinstance(facts.get("versions"), dict) else {}
    notes = facts.get("target_notes") if isinstance(facts.get("target_notes"), list) else []
    setting = [*map(str, notes or ()), ", ".join(f"{name} {each}" for name, each in (versions or {}).items())]
    blocks: list[Block] = [
        Heading([Code(target), ": ", Code(title)], 0),
        Listing(f"{result.case}\n{result.reason}"),
        Items(_standing(finding, known)),
        Heading("To reproduce", 1),
        *script,
        Paragraph("With moecheck, save this as case.json:"),
        Listing(json.dumps(result.case.to_dict(brief=True))),
        Listing(shlex.join(["moecheck", "replay", "case.json", "--target", target])),
        Heading("Versions", 1),
        Listing("\n".join([*setting, str(facts.get("device"))])),
    ]
    return as_markdown(blocks)


def _standing(finding: Finding, known: Entry | None) -> list[Text]:
    serving = Code(known.serving) if known and known.serving else "not yet graded. It was found by a direct call."
    items: list[Text] = [[Strong("In serving: "), serving]]
    if finding.condition:
        items.append([Strong("Seen: "), Code(f"{finding.condition} ({finding.cases} of the cases tried)")])
    if finding.flaky:
        items.append([Strong("Flaky: "), f"it failed {finding.failed} of {finding.runs} runs."])
    if known:
        items.append([Strong("Known: "), Code(known.link)])
    return items
