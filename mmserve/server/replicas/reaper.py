"""A script that kills the processes named in its arguments once its standard input closes.

After a kill -9 of the command, Ray's two agents outlive the rest by a minute, trying to report the death.
"""

import sys
from contextlib import suppress

import psutil


def main() -> None:
    processes = []
    for pid in sys.argv[1:]:
        with suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(int(pid)))  # now, so that a reused pid is told apart
    sys.stdin.read()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


if __name__ == "__main__":
    main()
