"""What planning needs to know of a machine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from accelbuf.sizes import GiB


@dataclass(frozen=True)
class Hardware:
    """A machine's sizes and rates, in bytes and seconds."""

    name: str
    memory_bytes: int
    flops: Mapping[str, float] = field(hash=False)  # of matrix products, by dtype name
    memory_bandwidth: float
    link_bandwidth: float  # between host and device, each way
    call_seconds: float

    def rate(self, dtype: Any) -> float:
        """Operations a second on `dtype`. A type that is not listed runs as float32 does."""
        return self.flops.get(str(dtype), self.flops["float32"])


CPU = Hardware("cpu", 16 * GiB, {"float32": 150e9}, 20e9, 8e9, 150e-6)
T4 = Hardware("T4", 15 * GiB, {"float32": 8.1e12, "float16": 65e12}, 320e9, 12.5e9, 50e-6)
