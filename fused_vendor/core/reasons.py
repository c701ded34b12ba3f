"""How a back end says that it cannot run a call."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Decline:
    """Why a back end cannot take a problem."""

    reason: str  # a stable code, such as "unaligned"
    message: str


class BackendError(RuntimeError):
    """A back end that was asked for by name cannot run the call. `reason` is a short code."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.args[1]} ({self.reason})"
