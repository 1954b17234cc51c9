"""The arguments of the `tnf` command. Each `dest` is a parameter of the function in `jobs.api`."""

import argparse
import re
from functools import partial
from importlib.metadata import version
from typing import Any, NoReturn, override

from jobs.options import (
    SIZE_HELP,
    EvaluateOptions,
    FitOptions,
    LearnOptions,
    PerceptualOptions,
    RunOptions,
    TokenizeOptions,
    list_options,
)

_INPUT_HELP = "directories, tars, Parquet or field files, or patterns of those; paths or URLs"
_PRESET_HELP = "image (the default), image-fast, series, field, ct, radiance, ..."
# The `dest` and the help of each positional argument, by its metavar.
_POSITIONALS = {
    "STORE": ("store", "the token store"),
    "MODEL": ("output", "the model directory to write"),
    "OUT": ("output", "the output directory"),
    "RUN": ("run", "the output directory of `tnf learn`"),
    "OBSERVATIONS": ("observations", "a file, a directory of files, or a table of stations"),
    "DIRECTORY": ("output", "the directory to write files to"),
    "SOURCE": ("source", "a directory, a table, an .npy file, scenes, or generate:NAME"),
    "SHARDS": ("output", "the directory to write shards to"),
}


class _Parser(argparse.ArgumentParser):
    @override
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"tnf: error: {message} (see {self.prog} --help)\n")


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of all commands. The parsed command's name is in `command`."""
    parser = _Parser(prog="tnf", description="Turn datasets of signals into neural-field tokens.")
    parser.add_argument("--version", action="version", version=f"tnf {version('tnf')}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    _add_training_commands(subparsers)
    _add_generation_commands(subparsers)
    _add_eval_command(subparsers)
    _add_store_commands(subparsers)
    _add_pack_command(subparsers)
    _add_demo_command(subparsers)
    return parser


def _add_training_commands(subparsers: Any) -> None:
    add_command = partial(_add_command, subparsers)
    summary = "fit, then tokenize, into OUT/model, OUT/tokens.zarr and OUT/report.html"
    run = add_command("run", summary, "INPUT", "OUT")
    _add_setting_options(run, _PRESET_HELP, RunOptions)
    fit = add_command("fit", "train the shared decoder", "INPUT", "MODEL")
    _add_setting_options(fit, _PRESET_HELP, FitOptions)
    for command in (run, fit):
        command.add_argument("--from", dest="parent", metavar="MODEL", help="fine-tune this model")

    summary = "add a perceptual decoder to a fitted image model"
    fit_perceptual = add_command("fit-perceptual", summary, "INPUT")
    fit_perceptual.add_argument(
        "model", metavar="MODEL", help="a model, a store, or the output of `tnf run`"
    )
    _add_setting_options(fit_perceptual, None, PerceptualOptions)

    tokenize = add_command("tokenize", "write every signal's tokens to a store", "INPUT", "STORE")
    add = tokenize.add_argument
    model_help = "its settings apply; default: STORE's own, or else pretrained:image-f8c16"
    add("--model", metavar="MODEL", help=model_help)
    add("--append", action="store_true", help="add new samples, and retry failed ones")
    _add_setting_options(tokenize, _PRESET_HELP, TokenizeOptions)

    learn = add_command(
        "learn", "train OUT/prior, and OUT/encoder for `tnf infer`, on a store", "STORE", "OUT"
    )
    learn.add_argument("--only", choices=["prior", "encoder"], help="train one of the two")
    preset_help = "paper-image or paper-scene; default: sized to the hardware"
    _add_setting_options(learn, preset_help, LearnOptions)


def _add_generation_commands(subparsers: Any) -> None:
    add_command = partial(_add_command, subparsers)
    sample = add_command("sample", "sample the prior, one file per signal", "RUN", "DIRECTORY")
    add = sample.add_argument
    add("--count", type=_parse_positive_int, default=16, metavar="N", help="default: 16")
    add("--label", metavar="L", help="a class name or id; default: the store's distribution")
    add(
        "--guidance",
        type=_parse_decimal,
        default=1,
        metavar="W",
        help="the classifier-free guidance scale; default: 1, which disables it",
    )
    add("--sampler", choices=["solver", "ddpm"], help="default: by the prior's objective")
    add("--steps", type=_parse_positive_int, metavar="N", help="default: 32, or 1000 for ddpm")
    add("--npz", metavar="FILE", help="also write one array, for FID evaluators")
    add("--size", type=_parse_size, metavar="S", help=SIZE_HELP)
    _add_perceptual_option(sample)
    _add_workers_option(sample, "Ray workers; default: run in this process")

    summary = "reconstruct signals from partial observations"
    infer = add_command("infer", summary, "RUN", "OBSERVATIONS", "DIRECTORY")
    infer.add_argument(
        "--refine",
        type=_parse_non_negative_int,
        nargs="?",
        const=100,
        default=0,
        metavar="STEPS",
        help="apply test-time optimization; STEPS defaults to 100",
    )
    infer.add_argument(
        "--noise-std",
        type=_parse_noise_std,
        default=0,
        metavar="STD",
        help="the stations' error in the variables' units, as in 0.5 or T=0.5,U=2; default: 0",
    )
    infer.add_argument(
        "--samples",
        type=_parse_positive_int,
        default=0,
        metavar="K",
        help="also write K samples of the posterior",
    )
    for command in (sample, infer):
        command.add_argument(
            "--seed", type=_parse_non_negative_int, default=0, metavar="S", help="default: 0"
        )
        _add_rendering_options(command)
        _add_overwrite_option(command)


def _add_eval_command(subparsers: Any) -> None:
    command = _add_command(subparsers, "eval", "measure a model against the original signals")
    add = command.add_argument
    add("model", metavar="MODEL", help="a model, or the output of `tnf run` or `tnf learn`")
    add("inputs", metavar="INPUT", nargs="+", help=_INPUT_HELP)
    add("--json", action="store_true", help="print JSON")
    add(
        "--train", nargs="+", metavar="INPUT", help="fit patch PCA on this; default: cross-validate"
    )
    add_network = partial(add, nargs="?", const=True, default=False, metavar="NETWORK")
    add_network("--lpips", help="add LPIPS: vgg (the default), or a Hugging Face ResNet")
    add_network("--fid", help="add reconstruction FID: inception (the default), or a Hub model")
    add("--store", help="the store that the prior was trained on; default: MODEL/tokens.zarr")
    _add_setting_options(command, None, EvaluateOptions)


def _add_store_commands(subparsers: Any) -> None:
    add_command = partial(_add_command, subparsers)
    decode = add_command("decode", "decode a store's tokens to files", "STORE", "DIRECTORY")
    decode.add_argument("--size", type=_parse_size, metavar="S", help=SIZE_HELP)
    decode.add_argument("--limit", type=_parse_positive_int, metavar="N", help="the first N rows")
    _add_perceptual_option(decode)
    _add_rendering_options(decode)
    _add_overwrite_option(decode)

    explain = add_command("explain", "render token maps and an interpolation", "STORE", "DIRECTORY")
    explain.add_argument(
        "--rows", type=int, nargs=2, default=[0, -1], metavar="ROW", help="default: first and last"
    )
    _add_overwrite_option(explain)
    inspect = add_command("inspect", "summarize a store, which may be incomplete", "STORE")
    inspect.add_argument("--json", action="store_true", help="print JSON")

    add = add_command("report", "write an HTML report on a store", "STORE").add_argument
    add("--output", metavar="FILE", help="default: next to the store")
    add(
        "--learned",
        metavar="RUN",
        help="the output directory of `tnf learn`; default: the store's parent directory",
    )
    verify = add_command("verify", "check every byte of a store against its checksums", "STORE")
    _add_run_assignments(verify)


def _add_pack_command(subparsers: Any) -> None:
    add = _add_command(
        subparsers, "pack", "write WebDataset shards", "SOURCE", "SHARDS"
    ).add_argument
    add_count = partial(add, type=_parse_positive_int, metavar="N")
    add_count("--shard-size", default=1000, help="samples per shard; default: 1000")
    add_count("--limit", "--count", help="the number of samples; default: all, or 1000 generated")
    add("--label-column", metavar="COLUMN", help="a table column: its name, index from 0, or none")
    add("--id-column", action="append", metavar="COLUMN", help="names each series; repeatable")
    add("--series", choices=["rows", "columns"], help="a table's series axis; default: rows")
    add("--header", action=argparse.BooleanOptionalAction, help="whether a table has a header row")
    add("--size", type=_parse_positive_int, metavar="S", help="the size of generated signals")
    add("--seed", type=_parse_non_negative_int, default=0, metavar="N", help="the generator's seed")


def _add_demo_command(subparsers: Any) -> None:
    demo = _add_command(subparsers, "demo", "run every stage on crops of a sample photograph")
    demo.add_argument("output", metavar="OUT", nargs="?", default="tnf-demo")
    demo.add_argument(
        "--minutes",
        type=_parse_decimal,
        default=1.5,
        metavar="M",
        help="the total training time; default: 1.5",
    )
    _add_workers_option(demo, "default: 2, or 1 on a single CPU")
    _add_run_assignments(demo)


def _add_command(
    subparsers: Any, name: str, summary: str, *positionals: str
) -> argparse.ArgumentParser:
    command = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    for metavar in positionals:
        if metavar == "INPUT":
            command.add_argument("inputs", metavar=metavar, nargs="+", help=_INPUT_HELP)
        else:
            dest, help_text = _POSITIONALS[metavar]
            # What follows INPUT is written, even if other commands read it.
            dest = "output" if positionals[0] == "INPUT" else dest
            command.add_argument(dest, metavar=metavar, help=help_text)
    return command


def _add_setting_options(
    command: argparse.ArgumentParser, preset_help: str | None, options_class: type
) -> None:
    add = command.add_argument_group("settings, in increasing order of precedence").add_argument
    if preset_help:
        add("--preset", metavar="NAME", help=preset_help)
    add("--config", metavar="FILE", help="a YAML file of settings")
    add(
        "--set",
        dest="assignments",
        action="append",
        default=[],
        metavar="A.B=VALUE",
        help="override one setting; repeatable",
    )
    for name, (_, metavar, help_text) in list_options(options_class).items():
        flag = f"--{name.replace('_', '-')}"
        if metavar:
            add(flag, metavar=metavar, help=help_text)
        else:
            add(flag, action="store_const", const=True, help=help_text)


def _add_rendering_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--views", type=_parse_positive_int, metavar="N", help="a scene's views; default: 8")
    add("--poses", metavar="SCENE", help="render from this scene's cameras, not a turntable")
    add("--allow-kind", metavar="MODULE.CLASS", help="import the model's custom signal type")
    _add_run_assignments(command)


def _add_perceptual_option(command: argparse.ArgumentParser) -> None:
    help_text = "for images: add texture with the perceptual decoder, which invents detail"
    command.add_argument("--perceptual", action="store_true", help=help_text)


def _add_overwrite_option(command: argparse.ArgumentParser) -> None:
    help_text = "allow replacing files that tnf did not write for this request"
    command.add_argument("--overwrite", action="store_true", help=help_text)


def _add_workers_option(command: argparse.ArgumentParser, help_text: str) -> None:
    command.add_argument("--workers", type=_parse_positive_int, metavar="N", help=help_text)


def _add_run_assignments(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--set",
        dest="assignments",
        action="append",
        default=[],
        metavar="run.NAME=VALUE",
        help="override one run setting, such as run.gpus=0; repeatable",
    )


def _parse_positive_int(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _parse_non_negative_int(text: str) -> int:
    return 0 if text == "0" else _parse_positive_int(text)


def _parse_size(text: str) -> list[int]:
    return [_parse_positive_int(side.strip()) for side in re.split("[xX×]", text)]


def _parse_noise_std(text: str) -> float | dict[str, float]:
    try:
        if "=" not in text:
            return float(text)
        pairs = (assignment.split("=") for assignment in text.split(","))
        return {name.strip(): float(value) for name, value in pairs}
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected a number, or one for each variable as in T=0.5,U=2, got {text!r}"
        ) from None


def _parse_decimal(text: str) -> float:
    if not re.fullmatch(r"\d{1,3}(\.\d*)?|\.\d+", text):
        raise argparse.ArgumentTypeError(f"expected a number below 1000, such as 1.5, got {text!r}")
    return float(text)
