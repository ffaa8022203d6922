import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lossscale.config.patterns import Pattern

ATOMS = st.sampled_from(
    ["a", "b", "A", ".", "/", r"\w", "[^a]", "[a-b/]", "^", "$", r"\b", "", "(?<=a)", "(?<!b/)", "(?!)"]
)
WRAPPERS = ["(%s)*", "(%s)+", "(%s)?", "(%s)*?", "(%s){2}", "(%s){1,3}", "(?=%s)", "(?!%s)", "(?i:%s)", "(?a:%s)"]
EXPRESSIONS = st.recursive(
    ATOMS,
    lambda inner: st.one_of(
        st.builds(str.__add__, inner, inner),
        st.builds("({}|{})".format, inner, inner),
        st.builds(str.__mod__, st.sampled_from(WRAPPERS), inner),
    ),
    max_leaves=6,
)
NESTED = "(?:z+)*"  # matches nothing in the texts, and makes any expression too costly to give to `re`


@settings(max_examples=300, deadline=None, derandomize=True)
@given(EXPRESSIONS, st.lists(st.text("abA/", max_size=5), min_size=3, max_size=6))
def test_agrees_with_re(source, texts):
    ours, theirs = Pattern(NESTED + source), re.compile(source)
    for text in texts:
        for test in ("fullmatch", "match", "search"):
            assert getattr(ours, test)(text) == bool(getattr(theirs, test)(text)), (test, text)


@pytest.mark.parametrize(
    "source",
    [
        r"(\w+/?)+bias",
        r"(\w|\w\w|/)*bias",
        r"((((.*)*)*)*)*bias",
        ".*" * 30 + "bias",
        ".?" * 200 + "bias",
        r"(.?){1000000000}bias",
        r"(?=(\w+/?)+bias).*",
    ],
    ids=lambda source: source[:24],
)
def test_expressions_on_which_re_would_not_finish(source):
    path = "encoder/layer_0/attention/" * 3
    assert Pattern(source).fullmatch(path + "bias")
    assert not Pattern(source).search(path + "kernel")


def test_a_simple_back_reference_works():
    assert [Pattern(r"(\w+)/\1").fullmatch(path) for path in ("fc/fc", "fc/w")] == [True, False]
