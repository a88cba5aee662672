"""The application that a Serve config names: the replicas, and their router behind Serve's proxy."""

import asyncio
from dataclasses import replace
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from mmserve.config import EngineConfig
from mmserve.errors import LoadError
from mmserve.server.keys import key_from_environment
from mmserve.server.replicas.cluster import confine_replica_port, machines
from mmserve.server.replicas.placement import place
from mmserve.server.replicas.replica import bind_replicas
from mmserve.server.replicas.replica_set import ReplicaSet
from mmserve.server.replicas.router import create_router
from mmserve.server.settings import ServerConfig

NOT_ARGUMENTS = {
    "api_key": "Serve shows its config to whoever asks; set MMSERVE_API_KEY where Ray starts on each machine",
    "jobs_folder": "several routers keep no jobs; leave it out",
    "host": "set it in http_options",
    "port": "set it in http_options",
}
NO_KEY = (
    "this machine has no API key; set MMSERVE_API_KEY before `ray start` on each machine, "
    "or put `allow_no_key: true` in args to let anyone in"
)


class Router:
    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, replicas: DeploymentHandle[Any], config: ServerConfig, *, allow_no_key: bool
    ) -> None:
        # Each machine has its own environment, and one that was forgotten would open the whole cluster.
        if not (key := key_from_environment()) and not allow_no_key:
            raise LoadError(NO_KEY)
        confine_replica_port()
        replica_set = ReplicaSet()
        self._routes = create_router(replica_set, replace(config, api_key=key), is_alone=False)
        self._watching = asyncio.create_task(replica_set.watch(replicas))

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._routes

    async def check_health(self) -> None:
        if self._watching.done():
            self._watching.result()


def build(args: dict[str, Any]) -> Any:
    """`engine` and `server` in `args` hold flags, spelt with underscores."""
    if not {"model", "replicas"} <= args.keys() <= {"model", "replicas", "engine", "server", "allow_no_key"}:
        raise LoadError(
            f"args has {sorted(args)}; give model and replicas, and at most engine, server and allow_no_key"
        )
    if not isinstance(allow_no_key := args.get("allow_no_key", False), bool):
        raise LoadError(f"allow_no_key is {allow_no_key!r}; it must be true or false, without quotes")
    if not isinstance(count := args["replicas"], int) or count < 1:
        raise LoadError(f"replicas is {count!r}; it must be a whole number above 0")
    for name, remedy in NOT_ARGUMENTS.items():
        if name in args.get("server", {}):
            raise LoadError(f"server.{name} cannot be in args: {remedy}")
    try:
        engine_config = EngineConfig(**args.get("engine", {}))
        config = ServerConfig(**args.get("server", {}))
    except TypeError as error:
        raise LoadError(f"{error}; `mmserve serve --help` lists the settings") from None
    placement = place(engine_config, count, machines())
    replicas = bind_replicas(args["model"], placement, config, count, drain_seconds=config.drain_seconds)
    router: Any = serve.deployment(
        serve.ingress()(Router),
        name="Front",  # as Serve configs name it
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=2 * config.max_queue,  # so that the excess gets the router's 429
        graceful_shutdown_timeout_s=config.drain_seconds,
        logging_config={"enable_access_log": False},
    )
    return router.bind(replicas, config, allow_no_key=allow_no_key)
