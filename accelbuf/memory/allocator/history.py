"""The record of what a pool moved and ran, for its timeline and its advice."""

import time
from collections import deque
from collections.abc import Sequence

from accelbuf.compat.backend import Device
from accelbuf.memory.allocator.calls import Call
from accelbuf.memory.allocator.ledger import Ledger
from accelbuf.memory.allocator.storage import Storage
from accelbuf.memory.allocator.traffic import TrafficMeter
from accelbuf.memory.tiers.host import HostTier
from accelbuf.memory.tiers.spill import SpillFile

_MOST_EVENTS = 20_000
_GLANCE = 0.1  # seconds; a call seen running this recently is taken to have ended just now

Event = tuple[str, str, float, float, int, int, int, int]


class Record:
    """A cut call's events and traffic, gathered without the pool's lock and added at its end."""

    def __init__(self) -> None:
        self.events: deque[Event] = deque(maxlen=_MOST_EVENTS)
        self.uploaded = self.downloaded = 0  # bytes, for all the devices together
        self.waited = 0.0  # the seconds that the calling thread spent on transfers


class History:
    def __init__(self, ledger: Ledger, host: HostTier, spill: SpillFile) -> None:
        self._ledger, self._host, self._spill = ledger, host, spill
        self.events: deque[Event] = deque(maxlen=_MOST_EVENTS)
        self.traffic = TrafficMeter()
        self._computed_until = 0.0

    def add(self, record: Record, devices: Sequence[Device], start: float) -> None:
        self.events += record.events
        self._ledger.count_upload(devices, record.uploaded // len(devices))
        self._ledger.count_download(devices, record.downloaded)
        if nbytes := record.uploaded + record.downloaded:
            self.traffic.note(start, time.perf_counter(), record.waited, nbytes)

    def note_upload(self, storage: Storage, start: float) -> None:
        type = storage.type
        self._ledger.count_upload(type.devices, type.upload_bytes // len(type.devices))
        self.log("upload", str(storage), start, type.upload_bytes)

    def note_download(self, storage: Storage, start: float, nbytes: int) -> None:
        self._ledger.count_download(storage.type.devices, nbytes)
        self.log("download", str(storage), start, nbytes)

    def note_dispatch(self, call: Call, start: float, nbytes: int) -> None:
        call.started, call.seen_running = start, time.perf_counter()
        self.log("run", call.name, start, nbytes)

    def note_compute(self, call: Call) -> None:
        """Logs a finished call. JAX gives no end time, so that is when it was last seen running."""
        now, start = time.perf_counter(), max(call.started, self._computed_until)
        end = now if now - call.seen_running < _GLANCE else call.seen_running
        self._computed_until = max(start, end)
        self.log("compute", call.name, start, 0, self._computed_until)

    def log(self, kind: str, name: str, start: float, nbytes: int, end: float = 0) -> None:
        used, now = self._ledger.most_used(), end or time.perf_counter()
        self.events.append(
            (kind, name, start, now, nbytes, used, self._host.used, self._spill.used)
        )
        if kind in ("upload", "download", "spill"):
            self.traffic.note(start, now, now - start, nbytes)
