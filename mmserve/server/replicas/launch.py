"""One command's replicas, from starting Ray to removing them."""

import asyncio
import logging
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from mmserve.config import EngineConfig
from mmserve.errors import EngineError
from mmserve.server.replicas import cluster
from mmserve.server.replicas.placement import local_resources, place
from mmserve.server.replicas.replica import OWNERS_NAMESPACE, bind_replicas
from mmserve.server.replicas.replica_set import ReplicaSet
from mmserve.server.settings import ServerConfig

logger = logging.getLogger(__name__)


class Owner:
    """An actor that Ray ends when this process does, which tells the replicas to leave."""


class ReplicaService:
    def __init__(
        self, model: str, engine_config: EngineConfig, config: ServerConfig, count: int, address: str | None
    ) -> None:
        self.replica_set = ReplicaSet()
        self.stopped = asyncio.Event()
        self._model = model
        self._config = config
        self._count = count
        self._address = address
        self._engine_config = engine_config
        self._name = f"mmserve-{uuid.uuid4().hex[:8]}"
        self._cleanup = ExitStack()
        self._watching: asyncio.Task[None] | None = None
        # Ray's calls block, so they need a thread. It must last, since Ray's processes die with it.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="mmserve-ray")

    async def start(self) -> None:
        handle = await asyncio.wrap_future(self._thread.submit(self._deploy))
        await self.replica_set.wait_until_warm(handle, self._count)
        self._watching = asyncio.create_task(self._watch(handle))

    async def _watch(self, handle: DeploymentHandle[Any]) -> None:
        try:
            await self.replica_set.watch(handle)
        except EngineError as error:
            logger.error("%s", error)
        finally:
            self.stopped.set()

    async def close(self) -> None:
        self.replica_set.close()
        if self._watching:
            self._watching.cancel()

    def remove(self) -> None:
        with self._thread:
            self._thread.submit(self._cleanup.close).result()

    def _deploy(self) -> DeploymentHandle[Any]:
        is_local = self._address is None
        if is_local:  # before Ray starts, so that a refusal comes at once
            placement = place(self._engine_config, self._count, [local_resources()])
        self._cleanup.enter_context(cluster.connected(self._address))
        if not is_local:
            placement = place(self._engine_config, self._count, cluster.machines())
            owner: Any = ray.remote(Owner)
            self._owner = owner.options(name=self._name, namespace=OWNERS_NAMESPACE, num_cpus=0).remote()
        device = placement.engine_config.device
        logger.info(
            "starting %d replicas on %s as %s; each asks Ray for %s, and takes %d requests at once",
            *(self._count, device, self._name, placement.actor_options, placement.max_requests),
        )
        replicas = bind_replicas(self._model, placement, self._config, self._count, has_owner=not is_local)
        serve.start(proxy_location="Disabled")  # changes nothing where Serve already runs
        self._cleanup.callback(serve.delete, self._name)
        # With no route, a cluster's proxy cannot offer the replicas to callers without the key.
        target = serve.RunTarget(replicas, self._name, route_prefix=None)
        return serve.run_many([target], wait_for_applications_running=False)[0]
