"""`mmserve bench`."""

import json
import logging
import random
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from mmserve.bench import inputs, load, report
from mmserve.config import check_settings, setting
from mmserve.documents.prompts import DOCTAGS_PROMPT

logger = logging.getLogger(__name__)

TEXT_REQUESTS = 16
TEXT_OUTPUT_TOKENS = 128
PAGE_OUTPUT_TOKENS = 4096


@dataclass(frozen=True, kw_only=True)
class BenchConfig:
    model: str | None = setting(None, "model name to send; default: the server's first")
    api_key: str | None = setting(None, "bearer key; default: $MMSERVE_API_KEY")
    prompt: str = setting(DOCTAGS_PROMPT, "text sent with each page")
    prediction: bool = setting(True, "send a PDF page's text layer as the prediction")
    num_requests: int | None = setting(
        None, f"requests a pass; default: one a page, or {TEXT_REQUESTS}", above=0
    )
    concurrency: int | None = setting(
        None, "most requests in flight; default: 1, or all with --rate", above=0
    )
    rate: float | None = setting(None, "mean arrivals a second", above=0)
    passes: int = setting(3, "passes, each on fresh inputs", above=0)
    input_len: int = setting(128, "words in a random prompt", above=0)
    max_tokens: int | None = setting(
        None, f"default: {PAGE_OUTPUT_TOKENS} a page, exactly {TEXT_OUTPUT_TOKENS} for random text", above=0
    )
    extra_body: str = setting("{}", "JSON object merged into every request")
    json: str | None = setting(None, "also write the report to this file")

    def __post_init__(self) -> None:
        check_settings(self)


async def bench(url: str, paths: list[Path], config: BenchConfig) -> bool:
    """Pages from `paths`, or random text without any. True if no request failed."""
    try:
        extra = {**json.loads(config.extra_body)}
    except (ValueError, TypeError):
        raise load.BenchError("--extra-body must be a JSON object, such as '{\"top_k\": 1}'") from None
    pages = inputs.load_pages(paths, config.num_requests) if paths else []
    count = config.num_requests or len(pages) or TEXT_REQUESTS
    concurrency = config.concurrency or (count if config.rate else 1)
    max_tokens = config.max_tokens or (PAGE_OUTPUT_TOKENS if pages else TEXT_OUTPUT_TOKENS)
    rng, passes = random.Random(), []  # unseeded, so that a second run is fresh to the server too
    async with load.connect(url, config.api_key) as client:
        common = {
            "model": config.model or await load.first_model(client),
            "temperature": 0,
            "max_tokens": max_tokens,
        }
        for number in range(1, config.passes + 1):
            logger.info("pass %d of %d: %d requests", number, config.passes, count)
            if pages:
                bodies = inputs.page_bodies(pages, count, config.prompt, config.prediction, rng)
            else:
                bodies = inputs.text_bodies(count, config.input_len, rng)
            # Every pass has the same arrival times, or they could not be compared.
            arrivals = random.Random(0)
            timings = await load.run_pass(
                client, [common | body | extra for body in bodies], concurrency, config.rate, arrivals
            )
            passes.append(report.summarise_pass(timings, of_pages=bool(pages)))
            for error in passes[-1]["errors"]:
                logger.error("a request failed: %s", error)
    figures = report.summarise(passes)
    Console().print(report.as_table(figures))
    if config.json:
        Path(config.json).write_text(json.dumps(figures, indent=2) + "\n", encoding="utf-8")
    return not any(each["failed"] for each in passes)
