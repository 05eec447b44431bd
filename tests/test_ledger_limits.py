"""Ledgers that would keep the TOML parser busy are refused at once."""

import pytest

from moecheck import InputError
from moecheck.records.ledger import Ledger

REFUSED = {
    "dotted key": ("a." * 60_000 + "a = 1", "line 1 .* dotted parts"),
    "quoted parts": ("\n" + "\"a=\" . 'b#' ." * 20_000 + "a = 1", "line 2 .* dotted parts"),
    "table header": ("[" + "a." * 60_000 + "a]", "dotted parts"),
    "after a long string": ('a = """\n"\n"""\nb = {' + "a." * 60_000 + "a = 1}", "line 4 .* dotted parts"),
    "nested lists": ("version = " + "[" * 60_000, "nested"),
    "nested tables": ("version = " + "{a.a.a.a.a.a.a.a = " * 150 + "1" + "}" * 150, "nested"),
    "long number": ("version = 0x" + "f" * 60_000, "number"),
    "many keys": ("a.b.c = 1\n" * 200_000, "characters"),
    "unclosed string": ('a = "' + '\\"' * 200_000, "not valid TOML"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_ledger_beyond_any_need_is_refused(name):
    text, message = REFUSED[name]
    with pytest.raises(InputError, match=message):
        Ledger.parse(text)


def test_strings_and_comments_may_hold_anything():
    odd = "a.[{" * 50 + "b." * 50 + "c" * 200
    text = f"# {odd}\n[[known]]\nlink = '{odd}'\nname = \"\\\"{odd}\"\ncause = '''\n{odd}'''\nwhen.hidden.min = 1\n"
    (entry,) = Ledger.parse(text).entries
    assert (entry.link, entry.name, entry.cause, entry.when) == (odd, f'"{odd}', odd, {"hidden": {"min": 1}})
