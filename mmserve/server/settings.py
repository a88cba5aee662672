"""The server's own settings; each is a flag of `mmserve serve`."""

from dataclasses import dataclass

from mmserve.config import check_settings, setting


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    host: str = setting("127.0.0.1", "address to listen on")
    port: int = setting(8000, "port to listen on", above=-1, below=65536)
    served_model_name: str | None = setting(None, "the model's name in the API; default: MODEL")
    api_key: str | None = setting(None, "bearer key for all routes but /health; default: $MMSERVE_API_KEY")
    max_body_mb: int = setting(128, "largest request body, in MiB", above=0)

    def __post_init__(self) -> None:
        check_settings(self)
