"""Config files as users write them."""

import pytest

from jobs.config_loader import parse_config_text, parse_overrides, read_preset, resolve_config
from tnf_core import TnfError


def load_config(text, preset="image-fast"):
    return resolve_config([read_preset(preset), parse_config_text(text.encode(), "a.yaml")])[0]


def test_empty_section_keeps_the_preset():
    config = load_config("decoder:\n  # width: 8\ntrain:\nrun:\n")
    assert (config.decoder.width, config.train.minutes) == (80, 10)


@pytest.mark.parametrize(
    "text",
    [
        "train.steps: 7\ntrain.seed: 3",
        "train.steps: 7\ntrain: {seed: 3}",
        "train:\ntrain.seed: 3\ntrain.steps: 7",
    ],
)
def test_dotted_keys_are_merged_into_their_section(text):
    train = load_config(text).train
    assert (train.steps, train.seed, train.minutes) == (7, 3, None)


@pytest.mark.parametrize(
    ("text", "expected"), [("1e4", 10_000), ("1.5E+3", 1500), ("1.0e4", 10_000), ("2.e1", 20)]
)
def test_integer_may_be_in_scientific_notation(text, expected):
    assert load_config(f"train: {{steps: {text}}}").train.steps == expected
    assert resolve_config([parse_overrides([], {"train.steps": text})])[0].train.steps == expected


def test_scientific_notation_applies_to_every_section_but_not_to_text():
    text = "signal: {size: [2e3], rate: 1.6e4}\ndecoder.solve_steps: 1e2\ninput.field: 1e5"
    config = load_config(text, "series")
    assert (config.signal.size, config.signal.rate) == ((2000,), 16_000)
    assert (config.decoder.solve_steps, config.input.field) == (100, "1e5")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {steps: 1.25e1}", "train.steps cannot be '1.25e1'"),
        ("train.steps: 1\ntrain: {steps: 2}", "sets train.steps both"),
        ("train.step: 1", "did you mean train.steps"),
        ("", "must contain a YAML mapping"),
        ("trian:", "did you mean train"),
        ("[" * 5000 + "]" * 5000, "levels of nesting"),
        ("train: " + "{a: " * 100 + "1" + "}" * 100, "levels of nesting"),
        ("train: &a {steps: *a}", "levels of nesting"),
        ("train: &a [*a, *a, *a, *a, *a, *a, *a, *a]", "100000 values"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_file_is_rejected_with_its_cause(text, message):
    with pytest.raises(TnfError, match=message):
        load_config(text)


def test_deeply_nested_assignment_is_rejected():
    with pytest.raises(TnfError, match="levels of nesting"):
        parse_overrides(["train.steps=" + "[" * 5000], {})
