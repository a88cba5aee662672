"""Graph capture, with the calls and the faults of torch_npu's `npu/graphs.py`."""

import os

import torch

from torch_npu.card import Pool
from torch_npu.limits import require

MAX_GRAPHS = 1800  # each takes at least one of the card's 2048 streams


class GraphPool(Pool):
    """Graphs that share a pool share their scratch memory, so they must run one after another."""

    def __init__(self):
        super().__init__()
        self.is_spoilt = False
        self.replayed_on = None
        torch.npu.card.graph_pools.add(self)


class DispatchMode:
    """While it is on, every attention call waits for an update."""

    def __enter__(self):
        torch.npu.card.is_dispatching = True

    def __exit__(self, *error):
        torch.npu.card.is_dispatching = False


class NPUGraph:
    def __init__(self):
        self.card = torch.npu.card
        self.steps = []
        self.graph_dispatch_mode = DispatchMode()
        self.auto_dispatch_capture = False

    def capture_begin(self, pool=None):
        card = self.card
        require(os.environ.get("TASK_QUEUE_ENABLE") != "2", "capture does not work under TASK_QUEUE_ENABLE=2")
        require(int(card.driver.partition(".")[0] or 25) >= 25, "this driver cannot capture")
        require(card.current is not card.default, "graphs must be captured on a non-default stream")
        require(len(card.graphs) < MAX_GRAPHS, "stream resources are insufficient (207008)")
        self.pool = pool or GraphPool()
        require(not self.pool.is_spoilt, "the pool of a failed capture is used again")
        self.takes_updates = card.is_dispatching
        card.graphs.add(self)
        card.capturing = self

    def capture_end(self):
        self.card.capturing = None
        fault = self.card.faults.get("capture_end")
        self.pool.is_spoilt = fault == ("updated" if self.takes_updates else "plain")
        require(not self.pool.is_spoilt, "injected failure in capture_end")

    def replay(self):
        stream = self.pool.replayed_on = self.pool.replayed_on or self.card.current
        require(stream is self.card.current, "graphs that share a pool are replayed on two streams")
        self.card.replay(self)

    def update(self, cpu_update_input):
        require(self.auto_dispatch_capture, "update needs auto_dispatch_capture=True")
        [values] = cpu_update_input
        self.card.update(self, {key: list(lengths) for key, lengths in values.items()})
