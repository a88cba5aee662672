"""What each replica asks of Ray, and what it then takes. Arithmetic only: it needs no running Ray."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from mmserve.backends import DEVICE
from mmserve.backends.cpu.backend import CpuBackend
from mmserve.backends.cuda import CudaBackend
from mmserve.backends.npu.backend import NpuBackend, npu_is_present
from mmserve.config import EngineConfig
from mmserve.errors import LoadError
from mmserve.host.cores import count_cores

logger = logging.getLogger(__name__)

Resources = Mapping[str, float]  # of one machine, by Ray's names
CARD_RESOURCES = {"cuda": "GPU", "npu": "NPU"}
TUNINGS = {"cuda": CudaBackend.tuning, "npu": NpuBackend.tuning}
RESOURCE_STEPS = 10_000  # Ray counts resources in ten-thousandths
# One batch decodes while the next is read and resized, so that a freed row is filled at once.
BATCHES_ADMITTED = 2


@dataclass(frozen=True)
class Placement:
    """The same for each replica."""

    engine_config: EngineConfig
    actor_options: dict[str, Any]
    max_requests: int
    num_threads: int


def local_resources() -> Resources:
    """The cards as torch counts them, since Ray would also count those that this torch cannot use."""
    num_npus = torch.get_device_module("npu").device_count() if npu_is_present() else 0
    return {"CPU": count_cores(), "GPU": torch.cuda.device_count(), "NPU": num_npus}


def choose_device(device: str, machines: Sequence[Resources]) -> str:
    if not (match := DEVICE.fullmatch(device)) or match["index"]:
        raise LoadError(
            f"replicas cannot run on device {device!r}; use auto, cpu, cuda or npu, and pick cards with --devices"
        )
    if device == "auto":
        present = (kind for kind, name in CARD_RESOURCES.items() if any(m.get(name) for m in machines))
        return next(present, "cpu")
    return "npu" if device == "ascend" else device


def place(config: EngineConfig, count: int, machines: Sequence[Resources]) -> Placement:
    config = replace(config, device=choose_device(config.device, machines))
    num_rows = config.max_num_seqs or TUNINGS.get(config.device, CpuBackend.tuning).max_num_seqs
    cores = [int(machine.get("CPU", 0)) for machine in machines]
    num_cores = max(
        (size for size in range(1, max(cores) + 1) if sum(total // size for total in cores) >= count),
        default=0,
    )
    options: dict[str, Any] = {"num_cpus": num_cores}
    if resource := CARD_RESOURCES.get(config.device):
        cards = [int(machine.get(resource, 0)) for machine in machines]
        num_cards = cards_for_each(count, config.tensor_parallel_size or 1, cards, resource)
        config = replace(config, memory_share=min(config.memory_share, num_cards))
        # Cards alone decide where a replica goes: the cores that were counted may be on other machines.
        claim = {"num_gpus": num_cards} if resource == "GPU" else {"resources": {resource: num_cards}}
        options = {"num_cpus": 0, **claim}
    return Placement(
        engine_config=config,
        actor_options=options,
        max_requests=BATCHES_ADMITTED * num_rows,
        num_threads=max(1, num_cores),
    )


def cards_for_each(count: int, num_ranks: int, cards: Sequence[int], resource: str) -> float:
    if not (total := sum(cards)):
        raise LoadError(f"there is no {resource} for the replicas; check the driver, or use --device cpu")
    if num_ranks > 1:
        if (room := sum(on_machine // num_ranks for on_machine in cards)) < count:
            raise LoadError(
                f"a replica with --tensor-parallel-size {num_ranks} needs that many whole cards on one machine, "
                f"so the {total} {resource}s hold {room}, not {count}; lower one of the two parallel sizes"
            )
        return num_ranks
    if count > total and count % total:
        logger.warning("%d replicas load %d cards unevenly; a multiple of %d would not", count, total, total)
    return RESOURCE_STEPS // math.ceil(count / total) / RESOURCE_STEPS
