"""An inference engine for small vision-language models. The names here are the public Python API."""

from importlib import import_module
from typing import TYPE_CHECKING

from mmserve.errors import DocumentError, EngineError, InvalidRequest, LoadError

if TYPE_CHECKING:
    from mmserve.blocking import BlockingEngine
    from mmserve.documents.batch.saved import load, load_folder
    from mmserve.documents.parsed import ParsedDocument, ParsedPage
    from mmserve.documents.tables import Table
    from mmserve.engine import Engine
    from mmserve.request import Delta, Reply
else:
    # Imported on first use, so that a child process, which needs one small module, starts quickly.
    _MODULES = {
        "BlockingEngine": "mmserve.blocking",
        "Delta": "mmserve.request",
        "Engine": "mmserve.engine",
        "ParsedDocument": "mmserve.documents.parsed",
        "ParsedPage": "mmserve.documents.parsed",
        "Reply": "mmserve.request",
        "Table": "mmserve.documents.tables",
        "load": "mmserve.documents.batch.saved",
        "load_folder": "mmserve.documents.batch.saved",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'mmserve' has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return [*globals(), *_MODULES]


__all__ = [
    "BlockingEngine",
    "Delta",
    "DocumentError",
    "Engine",
    "EngineError",
    "InvalidRequest",
    "LoadError",
    "ParsedDocument",
    "ParsedPage",
    "Reply",
    "Table",
    "load",
    "load_folder",
]
