"""The guide's code, as it stands in the guide."""

import re
import shlex

from tests.commands import ROOT, results


def test_the_guide_gets_to_a_campaign_in_under_20_lines(moecheck, tmp_path):
    code, commands = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/guide.md").read_text(), re.DOTALL)
    assert len([line for line in (code + commands).splitlines() if line]) < 20
    (tmp_path / "my_kernel.py").write_text(code)
    for command, few in zip(commands.splitlines(), ((), ("--max-cases", 12, "--seed", 0)), strict=True):
        done = moecheck(*shlex.split(command)[1:], *few, "--workers", 1, "--out", "run")
        assert done.returncode == 0, done.stdout + done.stderr
        assert sum(line["status"] == "pass" for line in results(tmp_path / "run")) >= 10
