"""`mmserve parse`: documents in, one Markdown file for each out."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mmserve.documents.markdown import page_markdown
from mmserve.documents.pages import DocumentError, Page, PageRanges, read_pages
from mmserve.documents.prompts import DOCTAGS_PROMPT
from mmserve.engine import Engine
from mmserve.errors import EngineError, InvalidRequest

logger = logging.getLogger(__name__)

# Enough to fill a batch; each holds a rendered page in memory.
PAGES_IN_FLIGHT = 16


def output_paths(inputs: list[Path], folder: Path) -> dict[Path, Path]:
    """Checked before the model loads, so that a slip of the keyboard costs no waiting."""
    sources: dict[Path, Path] = {}
    for path in inputs:
        if not path.is_file():
            raise DocumentError(f"{path} is not a file; name PDF or image files")
        target = folder / f"{path.stem}.md"
        if sources.setdefault(target, path) != path:
            raise DocumentError(f"{sources[target]} and {path} would both be written to {target}; rename one")
    folder.mkdir(parents=True, exist_ok=True)
    return {path: target for target, path in sources.items()}


class Parser:
    def __init__(self, engine: Engine, ranges: PageRanges | None) -> None:
        self._engine, self._ranges = engine, ranges
        self._slots = asyncio.Semaphore(PAGES_IN_FLIGHT)
        self._renderer = ThreadPoolExecutor(1, thread_name_prefix="mmserve-pdfium")
        self._num_problems = 0

    async def run(self, targets: dict[Path, Path]) -> bool:
        """True if every page of every document came out whole."""
        with self._renderer:
            async with asyncio.TaskGroup() as tasks:
                for path, target in targets.items():
                    if pages := await self._start_pages(path, tasks):
                        tasks.create_task(self._write(pages, target))
        return self._num_problems == 0

    async def _start_pages(self, path: Path, tasks: asyncio.TaskGroup) -> list[asyncio.Task[str]]:
        pages = read_pages(path, self._ranges)
        started: list[asyncio.Task[str]] = []
        while True:
            await self._slots.acquire()
            try:
                page = await asyncio.wrap_future(self._renderer.submit(next, pages, None))
            except DocumentError as error:
                note = self._flag(path, f"{'the rest was' if started else 'it was'} not parsed: {error}")
                if started:
                    started.append(tasks.create_task(asyncio.sleep(0, note)))
                page = None
            if page is None:
                self._slots.release()
                return started
            started.append(tasks.create_task(self._parse_page(path, page)))

    async def _parse_page(self, path: Path, page: Page) -> str:
        content = [{"type": "image", "image": page.image}, {"type": "text", "text": DOCTAGS_PROMPT}]
        try:
            reply = await self._engine.chat(
                [{"role": "user", "content": content}], temperature=0, prediction=page.as_prediction()
            )
            markdown = await asyncio.to_thread(page_markdown, reply.text, page.image)
        except (InvalidRequest, EngineError, ValueError) as error:
            return self._flag(path, f"page {page.number} failed: {error}")
        finally:
            self._slots.release()
        if reply.finish_reason == "length":
            return f"{markdown}\n\n{self._flag(path, f'page {page.number} was cut off at the token limit')}"
        logger.info("%s: page %d done", path, page.number)
        return markdown

    def _flag(self, path: Path, problem: str) -> str:
        """Reports the problem, and returns the comment that marks its place in the Markdown."""
        self._num_problems += 1
        logger.error("%s: %s", path, problem)
        return f"<!-- mmserve: {problem.replace('--', '- -')} -->"

    async def _write(self, pages: list[asyncio.Task[str]], target: Path) -> None:
        text = "\n\n".join(filter(None, await asyncio.gather(*pages))) + "\n"
        partial = target.with_name(f".{target.name}.partial")
        partial.write_text(text, encoding="utf-8")
        partial.replace(target)
        logger.info("wrote %s", target)
