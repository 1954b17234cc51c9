"""`import tnf`: results, errors, and the state of the calling process."""

import inspect
import logging
import os
import random
import subprocess
import sys
import typing

import numpy as np
import pytest
import torch

import tnf
from jobs.cli.parser import build_parser
from jobs.config_loader import parse_overrides
from tests import data

SMALL = parse_overrides(data.SMALL, {})
FIXTURES = data.ROOT / "tests/fixtures/format-1"


def capture_process_state():
    loggers = [logging.getLogger(name) for name in (None, "tnf")]
    return (
        dict(os.environ),
        os.getcwd(),
        [(logger.level, logger.propagate, [*logger.handlers]) for logger in loggers],
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
        torch.get_num_threads(),
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
    )


def test_import_loads_neither_torch_nor_ray():
    script = "import sys, tnf; tnf.fit; assert not {'torch', 'ray'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_command_has_a_typed_documented_function_with_its_arguments():
    (subparsers,) = build_parser()._subparsers._group_actions
    for command, parser in subparsers.choices.items():
        if command != "demo":
            function = getattr(tnf, {"eval": "evaluate"}.get(command, command.replace("-", "_")))
            names = {action.dest for action in parser._actions} - {"help", "json", "assignments"}
            assert names <= inspect.signature(function).parameters.keys()
            assert function.__doc__
            assert "return" in typing.get_type_hints(function)


def test_functions_return_objects_and_preserve_the_process_state(tmp_path):
    shards = data.write_shards(tmp_path / "shards", 20)
    single_thread = {"run.cpus": 1}
    settings = SMALL | single_thread
    tnf.fit(shards, tmp_path / "expected", settings=settings)
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(2)
    try:
        with torch.inference_mode(), torch.autocast("cpu"):
            expected_state = capture_process_state()
            tokenizer = tnf.fit(shards, tmp_path / "model", settings=settings)
            store = tnf.tokenize(
                [shards], tmp_path / "store", model=tokenizer, settings=single_thread
            )
            files = tnf.decode(store, tmp_path / "decoded", limit=3, size=8, settings=single_thread)
            assert capture_process_state() == expected_state
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_num_threads(1)
    assert tokenizer.fingerprint == tnf.Tokenizer.load(tmp_path / "expected").fingerprint
    data.assert_store_contains(store, range(20))
    assert files == sorted(map(str, tmp_path.glob("decoded/*.png")))
    assert (len(files), tnf.verify(store), tnf.inspect(store)["rows"]) == (3, 20, 20)


def test_tokenize_uses_the_current_weights_of_a_tokenizer(model, tmp_path):
    tokenizer, shards = tnf.Tokenizer.load(model), data.write_shards(tmp_path / "shards", 4)
    with torch.no_grad():
        for parameter in tokenizer.parameters():
            parameter.mul_(0.9)
    stored_weights = tnf.tokenize(
        shards, tmp_path / "store", model=tokenizer
    ).tokenizer.state_dict()
    torch.testing.assert_close(stored_weights, tokenizer.state_dict())


def test_named_option_takes_precedence_over_settings(tmp_path):
    shards, settings = data.write_shards(tmp_path / "shards", 4), {"train.steps": 9} | SMALL
    assert tnf.fit(shards, tmp_path / "model", steps=2, settings=settings).config.train.steps == 2


@pytest.mark.parametrize(
    ("call", "error_class", "message"),
    [
        (lambda: tnf.fit("photos", "out", minuts=1), TypeError, "fit.*minuts"),
        (lambda: tnf.tokenize("photos", "out", model="m", steps=1), TypeError, "steps"),
        (lambda: tnf.fit("photos", "out", minutes=-1), tnf.TnfError, "train.minutes"),
        (lambda: tnf.fit("photos", "out"), tnf.TnfError, "no input at"),
        (lambda: tnf.tokenize("photos", "out", model=7), tnf.TnfError, "path or a Tokenizer"),
        (lambda: tnf.learn("store", "out", only="decoder"), tnf.TnfError, "prior, encoder"),
        (lambda: tnf.sample(FIXTURES, "out", count=0), tnf.TnfError, "count cannot be 0"),
        (lambda: tnf.sample(FIXTURES, "out", size="8x"), tnf.TnfError, "size cannot be"),
    ],
)
def test_invalid_argument_raises_and_writes_nothing(
    tmp_path, monkeypatch, call, error_class, message
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error_class, match=message):
        call()
    assert os.listdir() == []
