"""`mmserve serve`, from one engine or from replicas."""

import argparse
import logging
import sys
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from mmserve.cli.flags import add_flags, settings
from mmserve.cli.help import USAGE_ERROR
from mmserve.cli.launch.translate import Translator
from mmserve.config import EngineConfig
from mmserve.host.download import pin_files
from mmserve.host.preflight import import_torch_npu
from mmserve.server.keys import key_from_environment
from mmserve.server.layout import lay_out
from mmserve.server.settings import ScaleConfig, ServerConfig

logger = logging.getLogger(__name__)

LOG_LEVELS = ("debug", "info", "warning", "error", "critical")


def add_serve_flags(command: argparse.ArgumentParser) -> None:
    """argparse supplies the defaults and `--help`. It stops at the first error, so it does not read the line."""
    command.epilog = "Launch lines of vLLM, LMDeploy and SGLang work too: see docs/migrating.md."
    command.add_argument("model", metavar="MODEL", nargs="?", help="hub id or folder")
    own_flags = [
        command.add_argument(
            "--config", type=str, metavar="FILE", help="YAML file of flags; the line's own win"
        ),
        command.add_argument(
            "--log-level", type=str, choices=LOG_LEVELS, default="info", help="default: info"
        ),
        *add_flags(command, ServerConfig, "server"),
        *add_flags(command, ScaleConfig, "several devices"),
        *add_flags(command, EngineConfig, "engine"),
    ]
    command.set_defaults(translator=Translator(own_flags))


def parse_launch_line(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """`words` are those after `serve`."""
    wants_help = any(word.partition("=")[0] in ("-h", "--help") for word in words)
    args = parser.parse_args(["serve", "--help"] if wants_help else ["serve"])
    launch = args.translator.translate(words)
    if launch.refusals:
        for refusal in launch.refusals.values():
            print(f"mmserve serve: error: {refusal}", file=sys.stderr)
        raise SystemExit(USAGE_ERROR)
    vars(args).update(launch.settings)
    for notice in launch.notices.values():
        logger.warning("%s", notice)
    if folder := args.allowed_local_media_path:
        logger.warning("--allowed-local-media-path lets every client have files below %s read", folder)
    logging.getLogger("mmserve").setLevel(args.log_level.upper())
    return args


def run_serve(args: argparse.Namespace) -> Coroutine[Any, Any, bool]:
    """Examines the devices before the event loop starts, so that Ctrl-C stops that at once."""
    config = ServerConfig(**settings(args, ServerConfig))
    if not config.api_keys:
        config = replace(config, api_key=key_from_environment())
    scale = ScaleConfig(**settings(args, ScaleConfig))
    engine_config, count = lay_out(args.model, EngineConfig(**settings(args, EngineConfig)), scale)
    model = args.model
    has_replicas = count > 1 or bool(scale.ray_address)
    if has_replicas:
        config = replace(config, served_model_name=config.model_names or model)
        model, engine_config = pin_files(model, engine_config, on_this_machine=not scale.ray_address)
    import_torch_npu()

    async def run() -> bool:
        if has_replicas:
            from mmserve.server.replicas.run import serve_replicas

            await serve_replicas(model, engine_config, config, count, scale.ray_address)
        else:
            from mmserve.server.run import serve

            await serve(model, engine_config, config)
        return True

    return run()
