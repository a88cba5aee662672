"""How the stand-in refuses."""

import torch

HALVES = (torch.float16, torch.bfloat16)


class Violation(RuntimeError):
    """A real card would have failed, hung, given a wrong answer or been very slow."""


def require(condition, message):
    if not condition:
        raise Violation(message)
