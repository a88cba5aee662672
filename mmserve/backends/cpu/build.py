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
from functools import partial
from pathlib import Path

SOURCES = Path(__file__).parent / "csrc"
LIBRARIES = Path(__file__).parent / "lib"
# Not -ffast-math: the kernels rely on NaN and on the order of their sums.
FLAGS = "-std=gnu11 -O3 -ffp-contract=fast -fno-math-errno -fno-trapping-math -fopenmp-simd"
FLAGS += " -fvisibility=hidden -pthread -fPIC -shared"
AVX2 = "-mavx2 -mfma -mf16c"
AVX512 = f"{AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512"
X86_FLAGS = {
    "avx512_bf16": f"{AVX512} -mavx512vnni -mavx512bf16",
    "avx512_vnni": f"{AVX512} -mavx512vnni",
    "avx512": AVX512,
    "avx2_vnni": f"{AVX2} -mavxvnni",
    "avx2": AVX2,
}
# GCC's first scheduling pass would hoist so many loads that sums no longer fit the registers.
ARM_FLAGS = {"neon_dot": "-march=armv8.2-a+dotprod+fp16 -fno-schedule-insns"}
MACHINE_FLAGS = {"x86_64": X86_FLAGS, "aarch64": ARM_FLAGS, "arm64": ARM_FLAGS}


def instruction_sets(machine: str) -> dict[str, str]:
    """Each one's flags. The fastest comes first."""
    return MACHINE_FLAGS.get(machine, {}) | {"plain": ""}


INSTRUCTION_SETS = instruction_sets(platform.machine())


def library_path(folder: Path, instruction_set: str) -> Path:
    """The name holds a digest of the sources, so that a checkout never loads a build of older ones."""
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]")))
    return folder / f"{instruction_set}-{hashlib.sha256(sources).hexdigest()[:12]}.so"


def compile_library(folder: Path, instruction_set: str, flags: str) -> Path | None:
    """None if there is no compiler, or one that is too old for this instruction set."""
    target = library_path(folder, instruction_set)
    compiler = os.environ.get("CC", "cc")
    options = shlex.split(f"{compiler} {FLAGS} {flags} {os.environ.get('CFLAGS', '')}")
    try:
        subprocess.run([*options, *sorted(SOURCES.glob("*.c")), "-lm", "-o", target], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"mmserve: the {instruction_set} kernels were not built: {error}", file=sys.stderr)
        return None
    return target


def build(folder: Path = LIBRARIES, sets: dict[str, str] = INSTRUCTION_SETS) -> list[Path]:
    folder.mkdir(exist_ok=True)
    for old in folder.glob("*.so"):
        old.unlink()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return [path for path in pool.map(partial(compile_library, folder), sets, sets.values()) if path]


def main(folder: str | Path = LIBRARIES, machine: str = platform.machine()) -> bool:
    """True if any build fails. For another machine, `$CC` must be a cross compiler."""
    sets = instruction_sets(machine)
    return len(build(Path(folder), sets)) < len(sets)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
