"""`mmserve parse`, against a model in this process or at a URL."""

import argparse
import sys
from pathlib import Path

from mmserve.cli.flags import add_flags, settings
from mmserve.cli.help import Parser, ShortHelp, describe_flags
from mmserve.cli.local_model import local_source
from mmserve.config import EngineConfig
from mmserve.documents.batch.models import LOCAL_SETTINGS, remote_source
from mmserve.documents.batch.progress import printable
from mmserve.documents.batch.prune import prune
from mmserve.documents.batch.run import ParseRun
from mmserve.documents.batch.settings import DEFAULT_MODEL, RunConfig
from mmserve.documents.batch.store import open_store, store_path
from mmserve.documents.fields.schema import schema_text
from mmserve.documents.options import OutputOptions, ParseOptions
from mmserve.errors import DocumentError

COMMON_FLAGS = {
    "--json": "",
    "--chunks": "",
    "--chunk-size": "N",
    "--tokenizer": "NAME",
    "--html": "",
    "--pdf": "",
    "--schema": "FILE",
    "--pages": "PAGES",
    "--password": "TEXT",
    "--read": "auto|model",
    "--model": "MODEL",
    "--url": "URL",
    "--api-key": "KEY",
}
SHORT_HELP = """\
usage: mmserve parse INPUT... -o DIR [FLAGS]

Turns documents into Markdown. An INPUT is a file, a folder or a glob.

examples:
  mmserve parse report.pdf -o out                          # writes out/report.md
  mmserve parse docs/ -o out --json --chunks               # a whole folder, for search
  mmserve parse scans/ -o out --pdf                        # searchable PDFs
  mmserve parse receipts/ -o out --schema receipt.json     # named fields, as JSON
  mmserve parse docs/ -o out --url http://127.0.0.1:8000   # with a server's model

Run a command again to resume it, or to read only what has changed.

flags:
  -o DIR             the folder for the outputs
{flags}
  --help-all         list every flag, the engine's too

The exit code is 3 if a document or a page was not read whole."""


def add_parse_flags(command: Parser) -> None:
    command.usage = "%(prog)s INPUT... -o DIR [FLAGS]"
    command.hint = "mmserve parse report.pdf -o out"
    command.add_argument("inputs", metavar="INPUT", nargs="*", type=Path, help="files, folders or globs")
    command.add_argument("-o", "--output", metavar="DIR", type=Path, help="the folder for the outputs")
    actions = [
        *add_flags(command, ParseOptions, "reading"),
        *add_flags(command, OutputOptions, "output"),
        *add_flags(command, RunConfig, "the run"),
        *add_flags(command, EngineConfig, "engine"),
    ]
    text = SHORT_HELP.format(flags=describe_flags(actions, COMMON_FLAGS))
    command.add_argument(
        "-h", "--help", action=ShortHelp, nargs=0, const=text, help="show examples and the common flags"
    )
    command.add_argument("--help-all", action="help", help="show this list")
    command.set_defaults(usage_error=command.error)


async def run_parse(args: argparse.Namespace) -> bool:
    if not (args.inputs or args.prune):
        args.usage_error("name an INPUT: a file, a folder or a glob")
    if not args.chunks and (args.tokenizer or args.chunk_tokens):
        args.usage_error("--tokenizer and --chunk-tokens are for chunks; add --chunks")
    if args.output is None:
        args.usage_error("name a folder for the outputs with -o DIR")
    config = RunConfig(**settings(args, RunConfig))
    engine_config = EngineConfig(**settings(args, EngineConfig))
    if not args.inputs:
        return run_prune(args.output)
    options = ParseOptions(**settings(args, ParseOptions))
    if args.schema is not None:
        args.schema = schema_text(Path(args.schema))
    outputs = OutputOptions(**settings(args, OutputOptions))
    run = ParseRun(args.inputs, args.output, options, outputs, config, engine_config)
    if config.url is None:
        source = local_source(config.model or DEFAULT_MODEL, engine_config)
    elif engine_config != EngineConfig(**{name: getattr(engine_config, name) for name in LOCAL_SETTINGS}):
        raise DocumentError("engine flags do not reach the server at --url; give them to `mmserve serve`")
    else:
        source = remote_source(config.url, config)
    async with source as model:
        return await run.run(model)


def run_prune(folder: Path) -> bool:
    if not store_path(folder).is_file():
        raise DocumentError(f"{folder} has no stored pages; give -o the folder of an earlier run")
    with open_store(folder) as store:
        print(printable(prune(store)), file=sys.stderr)
    return True
