"""`mmserve parse`, against a model in this process or at a URL."""

import argparse
from collections.abc import Coroutine
from typing import Any

from mmserve.cli.flags import settings
from mmserve.config import EngineConfig
from mmserve.documents.batch.settings import DEFAULT_MODEL, ParseConfig
from mmserve.engine import local_model
from mmserve.errors import DocumentError


def run_parse(args: argparse.Namespace) -> Coroutine[Any, Any, bool]:
    """Fetches a checkpoint before the event loop starts, so that Ctrl-C stops the download at once."""
    from mmserve.documents.batch.run import Batch

    config = ParseConfig(**settings(args, ParseConfig))
    engine_config = EngineConfig(**settings(args, EngineConfig))
    batch = Batch(args.inputs, args.output, config)
    if config.url is None:
        return batch.run(local_model(config.model or DEFAULT_MODEL, engine_config))
    if engine_config != EngineConfig():
        raise DocumentError("engine flags do not reach the server at --url; give them to `mmserve serve`")
    return batch.run_at(config.url)
