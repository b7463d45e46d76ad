"""The build-datastore command."""

import sys

import datastore
from datastore.command import run_command
from datastore.config import BuildOptions


def main() -> None:
    run_command("build-datastore", BuildOptions, lambda: datastore.build_datastore, sys.argv[1:])
