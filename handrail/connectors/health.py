"""What a transport has seen of its server, which the SDK's errors leave out."""

from dataclasses import dataclass


@dataclass
class Health:
    max_bytes: int
    received: int = 0
    """Since the last request was sent."""
    accepted: bool = False
    """The server took that request, so no later trouble is a refusal of it."""
    begun: bool = False
    """It has since asked something or shown progress, so not even its own error is one."""
    trouble: str | None = None
    """The first thing that went wrong. The connection is not used again."""
    refused: bool = False
    """That trouble certainly kept the server from acting."""
    last_words: str = ""
    """The end of what a process printed, beside its messages."""

    def new_request(self) -> None:
        self.received, self.accepted, self.begun = 0, False, False

    def admits(self, size: int) -> bool:
        self.received += size
        if self.received > self.max_bytes:
            self.fail(f"sent more than its `max_bytes` of {self.max_bytes:,} for one request")
        return self.received <= self.max_bytes

    def fail(self, trouble: str, *, refused: bool = False) -> None:
        if self.trouble is None:
            self.trouble, self.refused = trouble, refused and not self.accepted

    @property
    def account(self) -> str:
        printed = f". It last printed:\n{self.last_words}" if self.last_words else ""
        return f"{self.trouble}{printed}"
