"""SigLIP, on which the towers of Idefics3, MinerU2.0 and PaddleOCR-VL are built."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from mmserve_vision.checkpoint import WeightSource
from mmserve_vision.kernels import Kernels
from mmserve_vision.vit import LayerNames, PatchEmbedding, Resumable, Vit, VitShape


class Siglip:
    def __init__(
        self,
        vision: Any,
        shape: VitShape,
        preprocessor: Mapping[str, Any],
        weights: WeightSource,
        kernels: Kernels,
    ) -> None:
        self.side: int = vision.image_size // vision.patch_size  # of a tile, in patches
        patch = vision.patch_size
        embeddings = weights.under("embeddings.")
        self.embed = PatchEmbedding(
            kernels,
            embeddings.take("patch_embedding.weight", shape.width, 3, patch, patch),
            embeddings.take("patch_embedding.bias", shape.width),
            preprocessor,
        )
        self.positions = kernels.place(
            embeddings.take("position_embedding.weight", self.side**2, shape.width)
        )
        self.vit = Vit(kernels, weights.under("encoder.layers."), shape, LayerNames())

    def encode_tiles(self, patches: Tensor) -> Resumable[Tensor]:
        """Takes square tiles of the size that it was trained on. Returns [patches, width], before the last norm."""
        x = self.embed(patches).unflatten(0, (-1, self.side**2)) + self.positions
        return self.vit.run(x.flatten(0, 1), [self.side**2] * len(x))
