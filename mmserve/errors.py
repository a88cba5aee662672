"""The ways in which mmserve fails, told apart by who can fix them."""


class InvalidRequest(ValueError):
    """The request is at fault. `param` names the field, where one does."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class LoadError(RuntimeError):
    """The checkpoint, the device or a setting keeps the engine from starting."""


class EngineError(RuntimeError):
    """A valid request could not be finished."""


class DocumentError(ValueError):
    """A file cannot be parsed, or not in the way asked; the message says why."""
