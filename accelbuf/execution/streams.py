"""A clock for dry runs: a host thread, a compute stream, and a copy stream each way."""

from accelbuf.hardware import Hardware
from accelbuf.tensor_type import TensorType


class Streams:
    """Each method that starts work returns the moment at which it ends.

    If it is not `pipelined`, as on a CPU, the host thread does the copying itself.
    """

    def __init__(self, hardware: Hardware, *, pipelined: bool) -> None:
        self._hardware, self._pipelined = hardware, pipelined
        self._host = self._compute = self._up = self._down = 0.0  # when each is next free
        self._skipped = 0.0
        self.compute_seconds = self.up_seconds = self.down_seconds = 0.0  # how long each is busy

    @property
    def seconds(self) -> float:
        return max(self._host, self._compute, self._up, self._down) + self._skipped

    @property
    def link_seconds(self) -> float:
        if self._pipelined:
            return max(self.up_seconds, self.down_seconds)
        return self.up_seconds + self.down_seconds

    def compute(self, seconds: float, after: float) -> float:
        self._host += self._hardware.call_seconds
        self.compute_seconds += max(seconds, self._hardware.call_seconds)
        self._compute = max(self._host, self._compute, after) + seconds
        return self._compute

    def upload(self, type: TensorType) -> float:
        seconds = self._seconds(type)
        self.up_seconds += seconds
        if not self._pipelined:
            self._host += seconds
            return self._host
        # XLA makes a copy into new device memory wait for all the compute enqueued before it.
        self._up = max(self._host, self._up, self._compute) + seconds
        return self._up

    def download(self, type: TensorType, after: float) -> float:
        seconds = self._seconds(type)
        self.down_seconds += seconds
        self._down = max(self._host, self._down, after) + seconds
        return self._down

    def wait(self, moment: float) -> None:
        self._host = max(self._host, moment)

    def measure(self) -> tuple[float, ...]:
        return self.seconds, self.compute_seconds, self.up_seconds, self.down_seconds

    def repeat(self, since: tuple[float, ...], times: int) -> None:
        """Adds what has passed `since` a measure that many times more."""
        pairs = zip(self.measure(), since, strict=True)
        total, compute, up, down = ((now - then) * times for now, then in pairs)
        self._skipped += total
        self.compute_seconds += compute
        self.up_seconds += up
        self.down_seconds += down

    def _seconds(self, type: TensorType) -> float:
        """Each device has a link of its own."""
        return type.upload_bytes / len(type.devices) / self._hardware.link_bandwidth
