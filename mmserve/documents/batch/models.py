"""The model that a run uses. Nothing is fetched, imported or loaded for it until a page needs that."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from mmserve.documents.batch.settings import RunConfig
from mmserve.documents.read.client import ChatModel
from mmserve.documents.read.markups import ModelHints

# The engine's settings that apply with a URL too, since pages are drawn and laid out here.
LOCAL_SETTINGS = ("max_pixels", "layout_model", "hub", "download_dir")


@dataclass(frozen=True, kw_only=True)
class ModelIdentity:
    fingerprint: Sequence[object]  # JSON that changes when the model's replies might
    earlier_fingerprint: object = None  # what an earlier release stored for the same model, if that differs
    limits: str = ""  # the settings that decide only where a reply is cut off
    checkpoint: Path | None = (
        None  # of a local model, whose fingerprint starts with the stamps of these files
    )


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    hints: ModelHints
    model: ChatModel
    identify: Callable[[], Awaitable[ModelIdentity]]


@asynccontextmanager
async def remote_source(url: str, config: RunConfig) -> AsyncIterator[ModelSource]:
    from mmserve.documents.read.remote import RemoteModel, connect, find_model  # httpx is slow to import

    async with connect(url, config.api_key, config.timeout) as client:
        listed = await find_model(client, config.model, retries=config.retries)
        # A server that names its checkpoint may move to another address and keep its stored pages.
        names = [listed.id, listed.root or str(client.base_url)]

        async def identify() -> ModelIdentity:
            return ModelIdentity(
                fingerprint=listed.fingerprint or names,
                earlier_fingerprint=listed.fingerprint and names,
                limits=str(listed.max_model_len),
            )

        yield ModelSource(
            hints=ModelHints(names=[name for name in (listed.root, listed.id) if name]),
            model=RemoteModel(client, listed, retries=config.retries),
            identify=identify,
        )
