"""The build-index and knn-lm commands."""

import argparse
import sys
from collections.abc import Callable
from typing import Any

import datastore
import index
from datastore.command import run_command

# Each function is found only once its options have parsed, so that --help imports no torch.
COMMANDS: dict[str, tuple[type, Callable[[], Any]]] = {
    "eval": (index.EvalOptions, lambda: index.evaluate),
    "tune": (index.TuneOptions, lambda: index.tune),
    "generate": (index.GenerateOptions, lambda: index.generate),
    "targets": (index.TargetsOptions, lambda: index.write_targets),
    "import": (datastore.ImportOptions, lambda: datastore.import_store),
    "export": (datastore.ExportOptions, lambda: datastore.export_store),
    "inspect": (datastore.InspectOptions, lambda: datastore.inspect_store),
    "verify": (datastore.VerifyOptions, lambda: datastore.verify_store),
    "serve": (index.ServeOptions, lambda: index.serve),
}


def build_index_main() -> None:
    run_command("build-index", index.BuildIndexOptions, lambda: index.build_index, sys.argv[1:])


def knn_lm_main() -> None:
    parser = argparse.ArgumentParser("knn-lm", description="Use a datastore.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (options, _) in COMMANDS.items():
        commands.add_parser(name, help=options.__doc__, add_help=False)
    name = parser.parse_args(sys.argv[1:2]).command
    run_command(f"knn-lm {name}", *COMMANDS[name], sys.argv[2:])
