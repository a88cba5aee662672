"""Compiles the C kernels, once for each instruction set. `pip install` runs it, through `hatch_build.py`.

It imports nothing of mmserve, whose dependencies are not there at that point.
"""

import hashlib
import os
import platform
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent / "csrc"
LIBRARIES = Path(__file__).parent / "lib"
# Not -ffast-math: the kernels rely on NaN and on the order of their sums.
FLAGS = "-std=gnu11 -O3 -ffp-contract=fast -fno-math-errno -fno-trapping-math -fopenmp-simd"
FLAGS += " -fvisibility=hidden -fPIC -shared"
AVX2 = "-mavx2 -mfma -mf16c"
AVX512 = f"{AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512"
X86_FLAGS = {
    "avx512_bf16": f"{AVX512} -mavx512vnni -mavx512bf16",
    "avx512_vnni": f"{AVX512} -mavx512vnni",
    "avx512": AVX512,
    "avx2_vnni": f"{AVX2} -mavxvnni",
    "avx2": AVX2,
}
# The fastest comes first.
INSTRUCTION_SETS = (X86_FLAGS if platform.machine() == "x86_64" else {}) | {"plain": ""}


def library_path(folder: Path, instruction_set: str) -> Path:
    """The name holds a digest of the sources, so that a checkout never loads a build of older ones."""
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]")))
    return folder / f"{instruction_set}-{hashlib.sha256(sources).hexdigest()[:12]}.so"


def compile_library(folder: Path, instruction_set: str) -> Path | None:
    """None if there is no compiler, or one that is too old for this instruction set."""
    target = library_path(folder, instruction_set)
    compiler = os.environ.get("CC", "cc")
    options = shlex.split(
        f"{compiler} {FLAGS} {INSTRUCTION_SETS[instruction_set]} {os.environ.get('CFLAGS', '')}"
    )
    try:
        subprocess.run([*options, *sorted(SOURCES.glob("*.c")), "-lm", "-o", target], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"mmserve: the {instruction_set} kernels were not built: {error}", file=sys.stderr)
        return None
    return target


def build(folder: Path = LIBRARIES) -> list[Path]:
    folder.mkdir(exist_ok=True)
    for old in folder.glob("*.so"):
        old.unlink()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return [
            path for path in pool.map(lambda name: compile_library(folder, name), INSTRUCTION_SETS) if path
        ]


if __name__ == "__main__":
    sys.exit(len(build(*map(Path, sys.argv[1:]))) < len(INSTRUCTION_SETS))
