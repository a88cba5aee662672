"""The operations that the self-check covers, and the ways to run them.

A ladder lists the ways to run one operation, best first, and each of them is a rung.
"""

from enum import StrEnum


class Operation(StrEnum):
    RMS_NORM = "RMSNorm"
    LAYER_NORM = "LayerNorm"
    SWIGLU = "SwiGLU"
    GELU = "GELU"
    ROTARY = "rotary"
    KV_WRITE = "KV write"
    VISION_ATTENTION = "vision attention"
    PREFILL_ATTENTION = "prefill attention"
    DECODE_ATTENTION = "decode attention"
    COLLECTIVES = "collectives"
    MATMUL_ALL_REDUCE = "matmul all-reduce"


class Rung(StrEnum):
    FUSED = "fused"
    PORTABLE = "portable"
    # Attention kernels. TND and BSH are tensor layouts of Ascend's.
    TND = "TND"
    BSH = "BSH"
    VARLEN = "varlen"
    # For decode attention, a rung also says whether the step is replayed.
    TND_GRAPH = "TND graph"
    BSH_GRAPH = "BSH graph"
    VARLEN_GRAPH = "varlen graph"
    PORTABLE_GRAPH = "portable graph"
    TND_EAGER = "TND eager"
    BSH_EAGER = "BSH eager"
    VARLEN_EAGER = "varlen eager"
    PORTABLE_EAGER = "portable eager"
    # For collectives.
    GRAPH = "graph"
    EAGER = "eager"


# Every rung that is captured in a graph, and what replaces it when graphs are off.
WITHOUT_GRAPH: dict[str, Rung] = {
    Rung.TND_GRAPH: Rung.TND_EAGER,
    Rung.BSH_GRAPH: Rung.BSH_EAGER,
    Rung.VARLEN_GRAPH: Rung.VARLEN_EAGER,
    Rung.PORTABLE_GRAPH: Rung.PORTABLE_EAGER,
    Rung.GRAPH: Rung.EAGER,
}
