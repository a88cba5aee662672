"""How long the first of 16 pages takes, against that page alone. Every page goes through the model."""

import argparse
import asyncio
import time
from contextlib import aclosing

from mmserve import Engine
from tests.support.samples import REAL_MODEL


async def measure(path: str, *, to_the_end: bool) -> None:
    async with Engine(REAL_MODEL, embedding_cache_mb=0) as engine:
        for numbers in ("1", "1-16"):
            started = time.perf_counter()
            async with aclosing(engine.iter_pages(path, pages=numbers, read="model")) as pages:
                async for page in pages:
                    print(
                        f"page {page.number} of {numbers}: {time.perf_counter() - started:.1f} s", flush=True
                    )
                    if not to_the_end:
                        break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="of at least 16 pages")
    parser.add_argument("--all", action="store_true", help="go on to the last page")
    args = parser.parse_args()
    asyncio.run(measure(args.file, to_the_end=args.all))
