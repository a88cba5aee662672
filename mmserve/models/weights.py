"""Reads safetensors weights by name and shape, and notices any that are missing or left over."""

from copy import copy
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from mmserve.errors import LoadError
from mmserve.models.checkpoint import Checkpoint


class Weights:
    def __init__(self, checkpoint: Checkpoint) -> None:
        shards = checkpoint.read_json("model.safetensors.index.json").get("weight_map", {}).values()
        paths = sorted(
            {checkpoint.folder / name for name in shards} or checkpoint.folder.glob("*.safetensors")
        )
        if not paths:
            raise LoadError(
                f"{checkpoint.folder} has no .safetensors file; convert the weights to safetensors"
            )
        self._prefix = ""
        self._unread: dict[str, Any] = {}  # name -> its open file; shared by all views from `under`
        for path in paths:
            file = open_shard(path)
            self._unread |= dict.fromkeys(file.keys(), file)

    def under(self, prefix: str) -> "Weights":
        view = copy(self)
        view._prefix += prefix
        return view

    def has(self, name: str) -> bool:
        return self._prefix + name in self._unread

    def take(self, name: str, *shape: int) -> Tensor:
        name = self._prefix + name
        if name not in self._unread:
            raise LoadError(f"the checkpoint lacks the weight {name}; its files do not match its config.json")
        tensor: Tensor = self._unread.pop(name).get_tensor(name)
        if tensor.shape != shape:
            raise LoadError(f"{name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        return tensor

    def take_linear(
        self, name: str, outputs: int, inputs: int, bias: bool = True
    ) -> tuple[Tensor, Tensor | None]:
        return self.take(f"{name}.weight", outputs, inputs), self.take(
            f"{name}.bias", outputs
        ) if bias else None

    def skip(self, prefix: str) -> None:
        """Mark weights as known and unused."""
        for name in [name for name in self._unread if name.startswith(self._prefix + prefix)]:
            del self._unread[name]

    def check_all_read(self) -> None:
        if names := sorted(self._unread):
            raise LoadError(
                f"the checkpoint has {len(names)} weights that its architecture does not use, such as "
                f"{', '.join(names[:3])}; its files do not match its config.json"
            )


def open_shard(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise LoadError(f"{path} cannot be read ({error}); download it again") from error
