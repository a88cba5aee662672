"""A card on which work takes the time in `prices`, and no CPU. Tensors have shapes but no values."""

import mmap
import select
import struct
from collections import deque
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch

from torch_npu import kernels
from torch_npu.card import Card, Memory, NpuTensor, inner_of, map_tensors, storage_of
from torch_npu.limits import require
from torch_npu.prices import CALL_SECONDS, LAYER_UPDATE_SECONDS, GraphPrice, moving_seconds, operator_seconds

POLLED_SECONDS = 200e-6
METADATA = {"__get__", "__len__", "dim", "numel", "size", "stride", "is_contiguous", "is_floating_point"}
META = torch.device("meta")
SHAPE_KEYS = (
    "Meta",
    *(
        f"Composite{kind}"
        for kind in ("ImplicitAutograd", "ExplicitAutograd", "ExplicitAutogradNonFunctional")
    ),
)
# The card's busy seconds, and the host seconds by which the stand-in's own Python overran the constants.
METER = struct.Struct("dd")
has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
make_wrapper = torch.Tensor._make_wrapper_subclass


class Step(NamedTuple):
    """An operator in a graph."""

    name: str
    args: list
    kwargs: dict
    seconds: float


class PacedTensor(NpuTensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return torch.npu.card.call(func, args, kwargs or {})


def signature(values):
    parts = []
    for value in values:
        if type(value) is PacedTensor:
            value = value.spec
        elif type(value) is slice:
            value = (slice, value.start, value.stop, value.step)
        elif type(value) in (list, tuple):
            value = (
                tuple(value) if type(value) is list and value and type(value[0]) is int else signature(value)
            )
        parts.append(value)
    return tuple(parts)


def on_meta(value):
    if type(value) in (list, tuple) and value and isinstance(value[0], torch.Tensor):
        return [tensor.inner for tensor in value]
    return META if isinstance(value, torch.device) else inner_of(value)


def prefer_native_shape_functions():
    """torch overrides those that it has in C++ with Python ones, which take ten times an operator's price."""
    torch._meta_registrations._meta_lib_dont_use_me_use_register_meta._destroy()
    library = torch.library.Library("aten", "IMPL", "Meta")
    for kind in ("meta", "post_autograd", "pre_autograd"):
        for operator, function in torch._decomp.global_decomposition_table[kind].items():
            is_aten = isinstance(operator, torch._ops.OpOverload) and operator.namespace == "aten"
            is_real = is_aten and torch._C._dispatch_has_kernel(operator.name())
            if is_real and not any(has_kernel(operator.name(), key) for key in SHAPE_KEYS):
                library.impl(operator, function)
    return library


class PacedCard(Card):
    """Streams with work share the card equally. The host is the only source of work, so time is settled lazily."""

    tensor_type = PacedTensor

    def __init__(self, rules, meter_path):
        super().__init__(total_bytes=60 * 2**30)
        self.rules = rules
        with open(meter_path, "r+b") as file:
            self._meter = mmap.mmap(file.fileno(), METER.size)
        self._settled_at = perf_counter()
        self._busy = 0.0
        self._overrun = 0.0
        self._active = []
        self._timed = deque()
        self._plans = {}
        self._specs = {}
        self._shape_functions = prefer_native_shape_functions()
        self._tokens = np.random.default_rng(0).integers(1000, 30000, 2**16)
        self._num_downloads = 0

    def pin(self, tensor):
        return tensor.clone()

    def empty(self, size, stride, dtype):
        return self.wrap(torch.empty_strided(size, stride, dtype=dtype, device="meta"))

    def wrap(self, inner, memory=None):
        tensor = super().wrap(inner, memory)
        tensor.spec = self._spec_of(inner)
        return tensor

    def _spec_of(self, inner):
        """An object that stands for a layout, since hashing the layout at every call would cost too much."""
        return self._specs.setdefault((inner.shape, inner.stride(), inner.dtype), object())

    def call(self, func, args, kwargs):
        """A round trip through torch's dispatcher to Python costs more than the price of an operator. So torch's
        own functions skip it, and Huawei's take it once for each shape, to be checked against their schemas."""
        started = perf_counter()
        name = func.__name__
        if name in METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name == "copy_":
            return self._copy(started, *args)
        if name == "linear":
            args = (*args, *kwargs.values())
            kwargs = {}
        key = (func, signature(args), signature(kwargs.values()))
        if (plan := self._plans.get(key)) is None:
            if isinstance(func, torch._ops.OpOverloadPacket):
                with torch._C.DisableTorchFunctionSubclass():
                    result = func(*args, **kwargs)
                self._plans[key] = self._last_dispatched
                return result
            plan = self._plans[key] = self._plan(name, func, args, kwargs)
        return self._follow(name, plan, started, args, kwargs)

    def dispatch(self, func, args, kwargs):
        started = perf_counter()
        name = func._opname
        if name == "copy_":
            return self._copy(started, *args)
        self._last_dispatched = self._plan(name, func, args, kwargs)
        return self._follow(name, self._last_dispatched, started, args, kwargs)

    def _follow(self, name, plan, started, args, kwargs):
        outputs, container, is_view, seconds = plan
        results = []
        for output in outputs:
            if type(output) is tuple:
                inner, shape, stride, dtype, spec, num_bytes = output
                tensor = make_wrapper(PacedTensor, shape, stride, dtype=dtype, device=self.device)
                tensor.inner = inner
                tensor.spec = spec
                tensor.memory = args[0].memory if is_view else Memory(self, num_bytes)
                results.append(tensor)
            else:
                results.append(
                    kwargs.get("out", args[0] if args else None) if output == "written" else output
                )
        if self.capturing and not is_view:
            self.capturing.steps.append(
                Step(name, [inner_of(arg) for arg in args], map_tensors(inner_of, kwargs), seconds)
            )
        elif not is_view:
            self._enqueue(seconds)
            self._spend(started, CALL_SECONDS)
        return container(results) if container else results[0]

    def _plan(self, name, func, args, kwargs):
        args = [on_meta(value) for value in args]
        kwargs = {key: on_meta(value) for key, value in kwargs.items()}
        if name in self.rules:
            getattr(kernels, name)(*args, **kwargs)
            result = map_tensors(lambda x: x.new_empty(x.shape), self.rules[name](*args, **kwargs))
        elif name.startswith(("all_reduce", "all_gather")):
            result = None
        elif name == "index_select":  # torch has no quick shape function for these three
            result = args[0].new_empty(
                args[0].shape[: args[1]] + args[2].shape + args[0].shape[args[1] + 1 :]
            )
        elif name == "linear":
            result = args[0].new_empty(*args[0].shape[:-1], args[1].shape[0])
        elif name == "layer_norm":
            result = args[0].new_empty(args[0].shape)
        else:
            result = func(*args, **kwargs)
        seconds = operator_seconds(name, args, kwargs, result)
        if result is kwargs.get("out", args[0]) and ("out" in kwargs or name.endswith("_")):
            return ["written"], None, False, seconds
        container = type(result) if isinstance(result, list | tuple) else None
        outputs = [
            (x, x.shape, x.stride(), x.dtype, self._spec_of(x), x.nbytes)
            if isinstance(x, torch.Tensor)
            else x
            for x in (result if container else [result])
        ]
        is_view = all(isinstance(x, torch.Tensor) for x in (args[0], result[0] if container else result))
        is_view = is_view and storage_of(outputs[0][0]) == storage_of(args[0])
        return outputs, container, is_view, seconds

    def _copy(self, started, target, source, non_blocking=False):
        if type(target) is not PacedTensor and target.dtype == torch.int64:
            # The only integers that come back are chosen tokens. These are text in any real vocabulary.
            self._num_downloads += 1
            first = self._num_downloads * 131 % (len(self._tokens) - target.numel())
            target.numpy()[:] = self._tokens[first : first + target.numel()]
        seconds = moving_seconds(sum(x.inner.nbytes for x in (target, source) if type(x) is PacedTensor))
        if self.capturing:
            self.capturing.steps.append(Step("copy_", [], {}, seconds))
        else:
            self._spend(started, CALL_SECONDS)
            self._enqueue(seconds)
        return target

    def _spend(self, started, seconds):
        """Spins, holding the GIL. A call that took longer than its price is never refunded."""
        deadline = started + seconds
        self._overrun += max(0.0, perf_counter() - deadline)
        while perf_counter() < deadline:
            pass

    def _enqueue(self, seconds):
        if seconds:
            stream = self.current
            if stream.launched - stream.done <= perf_counter() - self._settled_at:  # it may have run dry
                self._settle()
                if stream not in self._active:
                    self._active.append(stream)
            stream.launched += seconds

    def _settle(self):
        now = perf_counter()
        clock = self._settled_at
        self._settled_at = now
        while self._active and clock < now:
            sharers = len(self._active)
            progress = min((now - clock) / sharers, *(s.launched - s.done for s in self._active))
            for event in self._timed:
                if event.seconds is None and event.position <= event.stream.done + progress + 1e-12:
                    event.seconds = clock + (event.position - event.stream.done) * sharers
            for stream in self._active[:]:
                stream.done += progress
                if stream.launched - stream.done < 1e-9:
                    stream.done = stream.launched
                    self._active.remove(stream)
            self._busy += progress * sharers
            clock += progress * sharers + 1e-9
        while self._timed and self._timed[0].seconds is not None:
            self._timed.popleft()

    def record(self, event):
        self._spend(perf_counter(), CALL_SECONDS)
        self._settle()
        event.position = event.stream.launched
        event.seconds = self._settled_at if event.position <= event.stream.done else None
        if event.is_timed and event.seconds is None:
            self._timed.append(event)

    def query(self, event):
        self._settle()
        return event.position <= event.stream.done

    def synchronize(self, event):
        while not self.query(event):
            work = event.position - event.stream.done
            seconds = sum(min(work, stream.launched - stream.done) for stream in self._active)
            # A sleep ends late, which would lengthen the modelled time, so its last stretch is polled.
            select.select([], [], [], max(0.0, seconds - POLLED_SECONDS))
        METER.pack_into(self._meter, 0, self._busy, self._overrun)

    def wait_event(self, stream, event):
        require(self.query(event), "the paced card cannot hold one stream for another")
        self._spend(perf_counter(), CALL_SECONDS)

    def replay(self, graph):
        started = perf_counter()
        if not hasattr(graph, "price"):
            graph.price = GraphPrice(graph.steps)
        self._spend(started, CALL_SECONDS)
        if not (graph.takes_updates and graph.price.num_layers):
            self._enqueue(self._graph_seconds(graph, graph.price.kv_lengths, parts=1))

    def _graph_seconds(self, graph, kv_lengths, parts):
        """Of each of the graph's equal `parts`."""
        return graph.price.seconds(kv_lengths) / parts

    def update(self, graph, values):
        """A layer's share of the step cannot start before its update."""
        started = perf_counter()
        num_layers = graph.price.num_layers
        layer_seconds = self._graph_seconds(graph, values["actual_seq_lengths_kv"], parts=num_layers)
        for _ in range(num_layers):
            self._spend(started, LAYER_UPDATE_SECONDS)
            started = perf_counter()
            self._enqueue(layer_seconds)
