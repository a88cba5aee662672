"""The routes for files and jobs."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from mmserve.errors import InvalidRequest
from mmserve.request import parse_as
from mmserve.server.connection import while_connected
from mmserve.server.documents.events import whole_reply
from mmserve.server.documents.form import read_form
from mmserve.server.documents.kept.files import Files, KeptFile
from mmserve.server.documents.kept.job import Job, page_part
from mmserve.server.documents.kept.jobs import Jobs
from mmserve.server.documents.kept.shelf import Room
from mmserve.server.documents.parser import Parser
from mmserve.server.documents.uploads import ReplyBudget
from mmserve.server.keys import tenant_of
from mmserve.server.replies import Refusal, json_response, large_response
from mmserve.server.routing import Route, RouteKind
from mmserve.server.settings import ServerConfig

Count = Annotated[int, msgspec.Meta(ge=0, le=2**31)]


class UrlQuery(msgspec.Struct):
    expiry: Count = 24  # hours


class ListQuery(msgspec.Struct):
    page: Count = 0
    page_size: Count = 100


class ResultQuery(msgspec.Struct, forbid_unknown_fields=True):
    partial: bool = False
    figures: bool = True


class Keeper:
    def __init__(self, parser: Parser, config: ServerConfig) -> None:
        self._config = config
        room = Room(config)
        self.files = Files(room, config)
        self.jobs = Jobs(parser, room, config)

    async def add_file(self, request: Request) -> Response:
        sent = await read_form(request, self._config)
        if sent.fields.get("purpose", "ocr") != "ocr":
            raise InvalidRequest("files are kept only for /v1/ocr; send purpose=ocr", "purpose")
        with sent.file:
            data = await asyncio.to_thread(sent.file.read)
        return json_response(self.files.add(sent.name, data, sent.tenant).describe())

    async def list_files(self, request: Request) -> Response:
        query = parse_as(ListQuery, dict(request.query_params))
        files = self.files.owned_by(tenant_of(request.scope))
        listed = [file.describe() for file in files[query.page * query.page_size :][: query.page_size]]
        return json_response({"object": "list", "data": listed, "total": len(files)})

    async def describe_file(self, request: Request) -> Response:
        return json_response(self._file(request).describe())

    async def file_url(self, request: Request) -> Response:
        hours = parse_as(UrlQuery, dict(request.query_params)).expiry
        path = self.files.signed_path(self._file(request), 3600 * hours)
        return json_response({"url": f"{request.base_url}{path}"})

    async def file_content(self, request: Request) -> Response:
        headers = {"Content-Disposition": "attachment", "X-Content-Type-Options": "nosniff"}
        return Response(self._file(request).data, headers=headers, media_type="application/octet-stream")

    async def delete_file(self, request: Request) -> Response:
        self.files.remove(file := self._file(request))
        return json_response({"id": file.id, "object": "file", "deleted": True})

    async def add_job(self, request: Request) -> Response:
        id_, job = await while_connected(request, self.jobs.submit(await read_form(request, self._config)))
        return json_response(job.describe(id_), 202)

    async def describe_job(self, request: Request) -> Response:
        return json_response(self._job(request).describe(request.path_params["id"]))

    async def job_page(self, request: Request) -> Response:
        job = self._job(request)
        if (part := page_part(request.path_params["number"])) not in job.written:
            raise Refusal(409, "that page is not among the job's finished ones", reason="unfinished")
        with self._unless_removed(request):
            return Response(await job.read(part), media_type="application/json")

    async def job_result(self, request: Request) -> Response:
        job = self._job(request)
        query = parse_as(ResultQuery, dict(request.query_params))
        state = job.record.state
        if state != "done" and not query.partial:
            if job.record.error:
                raise Refusal.from_error(job.record.error)
            message = f"the job is {state}, not done; add ?partial=true for the pages that it has"
            raise Refusal(409, message, reason="unfinished", values={"state": state})
        with self._unless_removed(request):
            events = job.events(has_figures=query.figures)
            return large_response(await whole_reply(events, ReplyBudget(self._config)))

    async def cancel_job(self, request: Request) -> Response:
        await asyncio.shield(self.jobs.cancel(job := self._job(request)))
        return json_response(job.describe(request.path_params["id"]))

    async def delete_job(self, request: Request) -> Response:
        await self.jobs.remove(self._job(request))
        return json_response({"id": request.path_params["id"], "object": "job", "deleted": True})

    def _file(self, request: Request) -> KeptFile:
        return self.files.find(request.path_params["id"], tenant_of(request.scope))

    def _job(self, request: Request) -> Job:
        return self.jobs.find(request.path_params["id"], tenant_of(request.scope))

    @contextmanager
    def _unless_removed(self, request: Request) -> Iterator[None]:
        """A job that is removed while it is being read gets its 404."""
        try:
            yield
        except FileNotFoundError:
            self._job(request)
            raise


KEPT_ROUTES = [
    Route(method, path, handler, kind=RouteKind.KEPT, is_mistrals=path.startswith("/v1/files"))
    for method, path, handler in [
        ("POST", "/v1/files", Keeper.add_file),
        ("GET", "/v1/files", Keeper.list_files),
        ("GET", "/v1/files/{id}", Keeper.describe_file),
        ("GET", "/v1/files/{id}/url", Keeper.file_url),
        ("GET", "/v1/files/{id}/content", Keeper.file_content),
        ("DELETE", "/v1/files/{id}", Keeper.delete_file),
        ("POST", "/v1/jobs", Keeper.add_job),
        ("GET", "/v1/jobs/{id}", Keeper.describe_job),
        ("GET", "/v1/jobs/{id}/pages/{number:int}", Keeper.job_page),
        ("GET", "/v1/jobs/{id}/result", Keeper.job_result),
        ("POST", "/v1/jobs/{id}/cancel", Keeper.cancel_job),
        ("DELETE", "/v1/jobs/{id}", Keeper.delete_job),
    ]
]
