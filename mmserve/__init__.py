"""An inference engine for small vision-language models. The names here are the public Python API."""

from mmserve.blocking import BlockingEngine
from mmserve.documents.render.report import ParsedPage
from mmserve.engine import Engine
from mmserve.errors import DocumentError, EngineError, InvalidRequest, LoadError
from mmserve.request import Delta, Reply

__all__ = [
    "BlockingEngine",
    "Delta",
    "DocumentError",
    "Engine",
    "EngineError",
    "InvalidRequest",
    "LoadError",
    "ParsedPage",
    "Reply",
]
