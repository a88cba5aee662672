"""The order in which requests enter the thread pool."""

import asyncio
from functools import partial

from mmserve.frontend.admission import Admission


async def test_admission_pauses_while_pixels_wait_and_resumes_by_priority():
    admission = Admission(num_threads=1, max_pixel_bytes=10)
    done = []
    admission.hold(10)
    calls = [
        asyncio.create_task(admission.run(partial(done.append, priority), priority=priority, request_id=0))
        for priority in (2, 0, 3, 1)
    ]
    await asyncio.sleep(0.05)
    assert done == []
    calls.pop().cancel()
    admission.release(10)
    await asyncio.gather(*calls)
    assert done == [0, 2, 3]
