"""`mmserve` with the overlaps that no flag turns off taken away too: the baseline of `benchmarks.paced`.

Under --no-overlap the thread pool and the event loop still work while the device does. Here preprocessing
and the device thread's turns exclude each other, and a turn lasts until the loop has taken its tokens.
"""

import sys
import threading
from typing import Any

from mmserve.cli.main import main
from mmserve.frontend.frontend import Frontend
from mmserve.runtime.pipeline import Pipeline


def serialise() -> None:
    build = Frontend._build
    turn = Pipeline.turn
    on_progress = Frontend.on_progress
    changed = threading.Condition()
    building = set()
    is_turning = [False]

    def build_alone(*arguments: Any) -> Any:
        """The pool's threads still run beside each other."""
        with changed:
            building.add(threading.get_ident())
            changed.wait_for(lambda: not is_turning[0])
        try:
            return build(*arguments)
        finally:
            with changed:
                building.remove(threading.get_ident())
                changed.notify_all()

    def turn_alone(pipeline: Pipeline) -> None:
        with changed:
            changed.wait_for(lambda: not building)
            is_turning[0] = True
        turn(pipeline)
        with changed:
            is_turning[0] = False
            changed.notify_all()

    def deliver_and_wait(frontend: Frontend, progress: Any) -> None:
        taken = threading.Event()
        on_progress(frontend, progress)
        frontend._from_device_thread(taken.set)
        taken.wait()

    Frontend._build = build_alone
    Frontend.on_progress = deliver_and_wait
    Pipeline.turn = turn_alone


if __name__ == "__main__":
    serialise()
    sys.exit(main())
