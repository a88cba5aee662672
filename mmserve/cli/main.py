"""The `mmserve` command. Heavy modules are imported by the subcommand that needs them."""

import argparse
import logging
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import uvloop

from mmserve.bench.load import BenchError
from mmserve.bench.run import BenchConfig, bench
from mmserve.cli.doctor.settings import DoctorConfig
from mmserve.cli.flags import add_flags, settings
from mmserve.cli.help import Parser
from mmserve.cli.parse import add_parse_flags, run_parse
from mmserve.cli.serve import add_serve_flags, parse_launch_line, run_serve
from mmserve.config import EngineConfig
from mmserve.documents.batch.settings import DEFAULT_MODEL
from mmserve.errors import DocumentError, EngineError, LoadError
from mmserve.host.preflight import import_torch_npu

FAILED = 1
INCOMPLETE = 3  # argparse uses 2 for a usage error
INTERRUPTED = 130


async def run_bench(args: argparse.Namespace) -> bool:
    return await bench(args.url, args.inputs, BenchConfig(**settings(args, BenchConfig)))


async def run_doctor(args: argparse.Namespace) -> bool:
    import_torch_npu()
    from mmserve.cli.doctor.report import doctor

    config = EngineConfig(**settings(args, EngineConfig))
    return await doctor(args.model, config, DoctorConfig(**settings(args, DoctorConfig)))


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="mmserve", description="Serve small vision-language models.")
    parser.add_argument("--version", action="version", version=version("mmserve"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, run: Any, summary: str, *, add_help: bool = True) -> Parser:
        # An abbreviated flag would stop working when a later release added another with the same start.
        command = commands.add_parser(
            name, help=summary, description=summary, allow_abbrev=False, add_help=add_help
        )
        command.set_defaults(run=run, failure_status=FAILED)
        return command

    command = add_command("serve", run_serve, "run the OpenAI-compatible server")
    add_serve_flags(command)

    command = add_command("parse", run_parse, "turn documents into Markdown", add_help=False)
    add_parse_flags(command)
    command.set_defaults(failure_status=INCOMPLETE)

    command = add_command("bench", run_bench, "measure any OpenAI-style server")
    command.add_argument(
        "inputs",
        metavar="INPUT",
        nargs="*",
        type=Path,
        help="pages, or folders of them; default: random text",
    )
    command.add_argument("--url", required=True, help="the server, such as http://127.0.0.1:8000")
    add_flags(command, BenchConfig, "load")

    command = add_command("doctor", run_doctor, "check a device's answers and speed, for a bug report")
    command.add_argument("model", metavar="MODEL", nargs="?", default=DEFAULT_MODEL, help="hub id or folder")
    add_flags(command, DoctorConfig, "answers")
    add_flags(command, EngineConfig, "engine")
    return parser


def main(argv: list[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("mmserve").setLevel(logging.INFO)
    parser = build_parser()
    args = parse_launch_line(parser, words[1:]) if words[:1] == ["serve"] else parser.parse_args(words)
    try:
        return 0 if uvloop.run(args.run(args)) else args.failure_status
    except (LoadError, EngineError, DocumentError, BenchError, OSError) as error:
        print(f"mmserve: {error}", file=sys.stderr)
        return FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
