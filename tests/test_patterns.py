"""Patterns from files mean what they do to `re`, and cannot hang."""

import re
import time

import pytest

from narrowgemm.checkpoints._patterns import Patterns

NAME = "model.layers.0.self_attn.q_proj"


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "pattern",
    ["a{e}", "a{e<=1}", "[[:alpha:]]", "[:a]", "a{,2}", "a{}", r"\[:", r"\N{COLON}", "(?i)A|b+"],
)
def test_they_mean_what_they_do_to_re(pattern):
    patterns = Patterns()
    for text in ("a", "b", "aa", "a{e}", "a{e<=1}", "a]", ":", "a{}", "[:", ""):
        assert patterns.match(pattern, text) == bool(re.match(pattern, text))
        assert patterns.fullmatch(pattern, text) == bool(re.fullmatch(pattern, text))


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("[", "'\\[' is malformed"),
        (r"\p{L}", "malformed"),
        ("a{99999999999999999999}", "malformed"),
        ("((a{999}){999}){999}", "too large"),
        ("(?:" * 40 + "a" + ")+" * 40, "too large"),
        ("[" + "".join(map(chr, range(300, 900))) + "]{9000}", "too large"),
        ("a" * 10**6, "too large"),
        ("(" * 5000 + ")" * 5000, "too deeply"),
        (None, "no string"),
    ],
    ids=range(9),
)
def test_what_cannot_be_compiled_at_once_is_refused(pattern, words):
    with pytest.raises(ValueError, match=words):
        Patterns().check(pattern)


def test_the_classic_blow_up_has_a_result():
    assert not Patterns().match("(.*)*(.*)*x", NAME)


def test_slowish_matches_do_not_add_up_to_a_hang():
    patterns, start, done = Patterns(), time.process_time(), 0
    with pytest.raises(ValueError, match="too long"):
        while done < 10**6:
            patterns.fullmatch(r"(.*)(.*)(.*)\1\2\d", NAME)
            done += 1
    assert done > 1
    assert time.process_time() - start < 3


def test_a_large_model_is_within_the_budget():
    patterns = Patterns()
    names = (f"model.layers.{i}.mlp.{'gate' if i % 4 else 'up_proj'}" for i in range(100_000))
    assert sum(patterns.match(r".*mlp\.(gate|router)$", name) for name in names) == 75_000
