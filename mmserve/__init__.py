"""An inference engine for small vision-language models. The names here are the public Python API."""

from mmserve.engine import Engine
from mmserve.errors import EngineError, InvalidRequest, LoadError
from mmserve.request import Delta, Reply

__all__ = ["Delta", "Engine", "EngineError", "InvalidRequest", "LoadError", "Reply"]
