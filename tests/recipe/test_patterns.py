"""Patterns, and the work that many of them take."""

import re
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import randn

from ptq_cli.recipe.patterns import NameIndex, matches

NAMES = ["a", "a.b", "ab.b", "a.b.a", "b.a.ab", "a..b", "aab", "a.[b]", "b.b"]
PIECES = ["a", "b", ".", r"\.", ".*", "*", "?", "[ab]", "[.a]", "[b]", "(a|b)", "(|a)", "|", "^", "$", "+"]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["", "re:"]), st.lists(st.sampled_from(PIECES), max_size=5).map("".join))
def test_the_index_finds_what_trying_every_name_finds(kind, text):
    try:
        expected = [name for name in NAMES if matches(kind + text, [name])]
    except re.error:
        return
    assert NameIndex({name: [name] for name in NAMES}).picked_by(kind + text) == expected


@pytest.mark.parametrize("form", ["layers.{}.proj", "*.{}.pro*", r"re:.*\.{}\.(proj|other)$"])
def test_planning_a_rule_for_each_layer_is_linear(planned, form):
    def calls(layers):
        tensors = {f"layers.{index}.proj.weight": randn(2, 32) for index in range(layers)}
        rules = [{"match": form.format(index), "scheme": "w4a16"} for index in range(layers)]
        count = 0

        def counted(*_):
            nonlocal count
            count += 1

        sys.setprofile(counted)
        try:
            planned(tensors, rules=rules)
        finally:
            sys.setprofile(None)
        return count

    calls(2)  # imports
    assert calls(80) < 8.4 * calls(10)
