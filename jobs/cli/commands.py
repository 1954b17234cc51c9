"""Calls the function of `jobs.api` that a parsed command line names, and prints its result."""

import json
from typing import Any

from jobs import api
from jobs.cli.evaluation_output import format_evaluation
from jobs.cli.output import escape_control_characters, format_store_summary
from jobs.config_loader import parse_overrides
from pipeline.executors.host_process import own_process
from tnf_core.io.storage import Storage


def execute_command(command: str, **arguments: Any) -> None:
    """Run `command`. Each argument's name is the `dest` that `build_parser` gave it."""
    if "assignments" in arguments:
        arguments["settings"] = parse_overrides(arguments.pop("assignments"), {})
    with own_process():
        _call_function(command, arguments)


def _call_function(command: str, arguments: dict[str, Any]) -> None:
    match command:
        case "inspect":
            summary = api.inspect(arguments["store"])
            print(json.dumps(summary) if arguments["json"] else format_store_summary(summary))
        case "eval":
            as_json = arguments.pop("json")
            scores = api.evaluate(**arguments)
            print(json.dumps(scores) if as_json else format_evaluation(scores))
        case "verify":
            row_count, url = api.verify(**arguments), Storage(arguments["store"]).url
            print(f"{escape_control_characters(url)}: all {row_count} rows are intact")
        case "demo":
            from jobs.demo import run_demo

            run_demo(**arguments)
        case _:
            getattr(api, command.replace("-", "_"))(**arguments)
