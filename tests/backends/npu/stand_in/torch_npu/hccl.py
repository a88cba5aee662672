"""The `hccl` process group. Its collectives are operators of the card, so graphs record them; gloo carries them."""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

from torch_npu.limits import require

library = torch.library.Library("hccl", "DEF")
library.define("all_reduce(Tensor(a!) x) -> ()")
library.define("all_gather(Tensor(a!) out, Tensor x) -> ()")


class ProcessGroup(dist.ProcessGroup):
    current = None

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        ProcessGroup.current = self
        faults = torch.npu.card.faults
        self.finds_cards_held = faults.get("hccl", 0) > 0
        faults["hccl"] = faults.get("hccl", 0) - 1
        torch.npu.card.join(rank, size, store)

    def getBackendName(self):
        return "hccl"

    def _get_backend(self, device):
        return self

    def get_hccl_comm_name(self, rank):
        return f"communicator of rank {rank}"

    def allreduce(self, tensors, options=None):
        # HCCL opens its communicator at the first collective.
        require(not self.finds_cards_held, "HCCL error EJ0001: the HCCP process cannot be initialised")
        torch.ops.hccl.all_reduce(*tensors)
        return launched()

    def all_gather_single(self, out, x, options=None):
        torch.ops.hccl.all_gather(out, x)
        return launched()

    _allgather_base = all_gather_single  # its name before torch 2.13


def launched():
    future = torch.futures.Future()
    future.set_result(None)
    return _create_work_from_future(future)


def all_reduce(x):
    ProcessGroup.current.gloo.allreduce([x]).wait()


def all_gather(out, x):
    group = ProcessGroup.current
    group.gloo.allgather([list(out.chunk(group.size()))], [x]).wait()


library.impl("all_reduce", all_reduce, "CPU")
library.impl("all_gather", all_gather, "CPU")
dist.Backend.register_backend("hccl", ProcessGroup, devices=["npu"])
