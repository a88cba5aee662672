"""The server's own settings; each is a flag of `mmserve serve`."""

from dataclasses import dataclass

from mmserve.config import check_settings, setting
from mmserve.documents.options import READERS
from mmserve.documents.pipeline import PAGES_IN_FLIGHT
from mmserve.documents.read.markups import MARKUPS
from mmserve.documents.source.pool import MAX_MEMORY_MB, MAX_SECONDS


def as_list(values: str | list[str] | None) -> list[str]:
    """A variable or a Serve config may give one value where the flag takes several. Empty ones are dropped."""
    return [value for value in (values if isinstance(values, list) else [values]) if value]


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    host: str = setting("127.0.0.1", "address to listen on")
    port: int = setting(8000, "port to listen on", above=-1, below=65536)
    served_model_name: str | list[str] | None = setting(
        None, "the model's names in the API, of which replies carry the first; default: MODEL"
    )
    api_key: str | list[str] | None = setting(
        None, "bearer keys for all routes but health; default: $MMSERVE_API_KEY, or $VLLM_API_KEY"
    )
    allowed_origins: str | list[str] | None = setting(
        None, "origins whose web pages may call the server (CORS), or *; default: none"
    )
    allowed_media_domains: list[str] | None = setting(
        None, "hosts (or host:port) that image and document URLs may name"
    )
    allowed_local_media_path: str | None = setting(None, "folder below which file:// URLs may be read")
    max_body_mb: int = setting(128, "largest request, in MiB, fetched images included", above=0)
    max_json_depth: int = setting(32, "deepest nesting in a request", above=5, below=500)
    max_json_items: int = setting(500_000, "most commas and opening brackets in a request", above=0)
    max_choices: int = setting(128, "most replies to a request: n times its prompts", above=0)
    header_seconds: float = setting(30.0, "time to send a request's headers", above=0)
    upload_seconds: float = setting(120.0, "time to send a request's body, and to fetch its images", above=0)
    send_seconds: float = setting(60.0, "time that a client may take none of its reply", above=0)
    max_queue: int = setting(4096, "most requests in the server at once", above=0)
    max_queued_mb: int = setting(4096, "most MiB of requests in the server at once", above=0)
    max_uploads: int = setting(128, "most documents being parsed at once, apart from jobs", above=0)
    max_running_jobs: int = setting(16, "most jobs being parsed at once; the others wait", above=0)
    max_kept: int = setting(10_000, "most files and jobs that the server keeps", above=0)
    max_kept_mb: int = setting(4096, "most MiB of files, and of jobs with their pages", above=0)
    keep_seconds: float = setting(86_400.0, "time that a file is kept, and a job after its end", above=0)
    jobs_folder: str | None = setting(
        None, "folder in which jobs outlive the server; default: they are kept in memory"
    )
    max_pages: int = setting(2000, "most pages to parse of one upload", above=0)
    max_reply_mb: int = setting(256, "most MiB of a reply that the server holds back", above=0)
    draw_seconds: float = setting(MAX_SECONDS, "most CPU time for rendering a page of an upload", above=0)
    draw_memory_mb: int = setting(MAX_MEMORY_MB, "most MiB for rendering a page of an uploaded PDF", above=0)
    parse_concurrency: int = setting(PAGES_IN_FLIGHT, "most pages in flight for one upload", above=0)
    parse_read: str = setting("auto", "who reads an upload that does not say", choices=READERS)
    parse_markup: str = setting(
        "auto", "what the model writes for an upload's pages", choices=("auto", *MARKUPS)
    )
    parse_prompt: str | None = setting(
        None, "text sent with each page of an upload; default: the format's own"
    )
    drain_seconds: float = setting(120.0, "time that running requests get after SIGTERM", above=0)

    def __post_init__(self) -> None:
        check_settings(self)

    @property
    def model_names(self) -> list[str]:
        return as_list(self.served_model_name)

    @property
    def api_keys(self) -> list[str]:
        return as_list(self.api_key)

    @property
    def origins(self) -> list[str]:
        return as_list(self.allowed_origins)


@dataclass(frozen=True, kw_only=True)
class ScaleConfig:
    devices: str | None = setting(
        None, "cards (on a CPU, cores) to use, such as 0,1,2,3; the two parallel sizes follow from them"
    )
    data_parallel_size: int | None = setting(None, "engines behind the one address", above=0)
    ray_address: str | None = setting(None, "a Ray cluster to run the replicas on; default: a local one")

    def __post_init__(self) -> None:
        check_settings(self)
