"""A back end that forgets part of the interface cannot be created."""

import pytest
import torch

from mmserve.backends import resolve_dtype
from mmserve.backends.accelerator import Accelerator
from mmserve.backends.base import Backend
from mmserve.backends.portable import PortableBackend
from mmserve.backends.torch_layers import TorchLayers
from mmserve.config import EngineConfig


@pytest.mark.parametrize("forgotten", sorted(Backend.__abstractmethods__))
def test_a_missing_override_is_an_error(forgotten):
    methods = {name: getattr(PortableBackend, name) for name in Backend.__abstractmethods__ - {forgotten}}
    with pytest.raises(TypeError, match=forgotten):
        type("Forgetful", (Backend,), methods)(torch.device("cpu"), torch.float32)


def test_a_card_does_not_inherit_a_cpus_streams_or_memory():
    assert not issubclass(Accelerator, PortableBackend)
    assert {"record_event", "upload", "cache_budget", "capture"} <= TorchLayers.__abstractmethods__


@pytest.mark.parametrize(("asked", "resolved"), [("auto", "float32"), ("bfloat16", "bfloat16")])
def test_the_dtype_that_a_cpu_resolves(asked, resolved):
    assert resolve_dtype(EngineConfig(device="cpu", dtype=asked)) == resolved
