"""What planning needs to know of a machine, and records of the usual ones."""

import math
import numbers
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from accelbuf.compat import backend
from accelbuf.compat.backend import Device
from accelbuf.errors import UsageError
from accelbuf.sizes import GiB, MiB


class _Rates(dict[str, float]):
    """A dict that cannot change, since plans are cached by the record that holds it."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("A Hardware record is frozen. Make another with dataclasses.replace.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> Any:
        return _Rates, (dict(self),)


@dataclass(frozen=True)
class Hardware:
    """A machine's sizes and rates, in bytes and seconds.

    `flops` gives the operations a second of a matrix product at JAX's default precision, by dtype
    name. `link_bandwidth` is between page-locked host memory and the device, each way.
    `allocator_share` is the part of the memory that JAX takes unless it is told otherwise.

    The rest prices the host: `call_seconds` to dispatch a step, `transfer_seconds` to issue the
    transfer of an array, and `copy_bandwidth` to copy within its own memory. `peer_bandwidth` is
    what one device can send to the others in a collective.

    `host_bytes` is the machine's RAM, `disk_bytes` its free disk, and `disk_bandwidth` what that
    disk reads or writes. Without them, the host has room for everything, and caches every file.

    >>> card = ab.Hardware("mine", 8 * 2**30, {"float32": 10e12}, 400e9, 12e9, 50e-6)
    >>> x = jax.ShapeDtypeStruct((8192, 8192), np.float32)
    >>> round(ab.plan(jnp.matmul, x, x, hardware=card).resident_seconds, 2)
    0.11
    """

    name: str
    memory_bytes: int
    flops: Mapping[str, float] = field(hash=False)
    memory_bandwidth: float
    link_bandwidth: float
    call_seconds: float
    allocator_share: float = 1.0
    accelerator: bool = True  # False if the device's memory is the host's own
    transfer_seconds: float = 50e-6
    copy_bandwidth: float = 5e9
    peer_bandwidth: float = 10e9
    host_bytes: int | None = None
    disk_bytes: int | None = None
    disk_bandwidth: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.flops, Mapping) or "float32" not in self.flops:
            raise UsageError(
                f"Hardware's flops={self.flops!r} has no rate for float32. Give operations a "
                "second by dtype name, such as {'float32': 8e12, 'float16': 65e12}."
            )
        object.__setattr__(self, "flops", _Rates(self.flops))
        sizes = ("memory_bytes", "memory_bandwidth", "link_bandwidth", "allocator_share")
        costs = ("call_seconds", "transfer_seconds")
        figures = {
            name: getattr(self, name)
            for name in (*sizes, "copy_bandwidth", "peer_bandwidth", *costs)
        }
        optional = ("host_bytes", "disk_bytes", "disk_bandwidth")
        figures |= {name: x for name in optional if (x := getattr(self, name)) is not None}
        figures |= {f"flops[{name!r}]": rate for name, rate in self.flops.items()}
        for name, value in figures.items():
            is_finite = isinstance(value, numbers.Real) and math.isfinite(value)
            if not is_finite or value < 0 or (value == 0 and name not in costs):
                raise UsageError(
                    f"Hardware's {name}={value!r} must be a positive number, in bytes and seconds."
                )

    @property
    def widens(self) -> bool:
        """Whether this accelerator has float16 but no bfloat16, which XLA multiplies as float32."""
        return self.accelerator and "float16" in self.flops and "bfloat16" not in self.flops

    def rate(self, dtype: Any) -> float:
        """Operations a second on `dtype`. A type that is not listed runs as float32 does."""
        return self.flops.get(str(dtype), self.flops["float32"])


def _tera(**rates: float) -> dict[str, float]:
    return {name: rate * 1e12 for name, rate in rates.items()}


def _gpu(
    name: str, mib: int, flops: dict[str, float], memory: float, link: float, peer: float = 0
) -> Hardware:
    """A GPU's record. Without a `peer` bandwidth, such as NVLink's, cards communicate over PCIe."""
    return Hardware(name, mib * MiB, flops, memory, link, 50e-6, 0.75, peer_bandwidth=peer or link)


def _tpu(name: str, gib: float, tera: float, memory: float, link: float, peer: float) -> Hardware:
    # By default a TPU multiplies float32 in one bfloat16 pass.
    flops = _tera(float32=tera, bfloat16=tera, int8=2 * tera)
    return Hardware(name, int(gib * GiB), flops, memory, link, 100e-6, peer_bandwidth=peer)


# Arithmetic and memory rates are the makers' peaks for dense matrices, with TF32 for float32 where
# a card has it. A GPU's link is four fifths of its PCIe peak. The TPUs' links, the host's costs
# and the whole of the CPU's record are estimates.
CPU = Hardware("cpu", 16 * GiB, {"float32": 150e9}, 20e9, 8e9, 150e-6, accelerator=False)
T4 = _gpu("T4", 15_095, _tera(float32=8.1, float16=65, int8=130, float64=0.25), 320e9, 12.5e9)
L4 = _gpu(
    "L4", 22_700, _tera(float32=60, float16=121, bfloat16=121, int8=242, float64=0.47), 300e9, 25e9
)
A100 = _gpu(
    "A100",
    40_400,
    _tera(float32=156, float16=312, bfloat16=312, int8=624, float64=19.5),
    1555e9,
    25e9,
    300e9,
)
H100 = _gpu(
    "H100",
    81_000,
    _tera(float32=495, float16=989, bfloat16=989, int8=1979, float64=67),
    3350e9,
    50e9,
    450e9,
)
V5E = _tpu("v5e", 15.75, 197, 819e9, 16e9, 90e9)
V6E = _tpu("v6e", 31.25, 918, 1640e9, 32e9, 180e9)
TYPICAL = _gpu(
    "a typical accelerator", 16_384, _tera(float32=50, float16=100, bfloat16=100), 600e9, 16e9
)
# The sizes are those that Colab's free runtimes show. The disk's rate is an estimate.
COLAB = replace(
    T4, name="colab", host_bytes=int(12.7 * GiB), disk_bytes=70 * GiB, disk_bandwidth=200e6
)
COLAB_TPU = replace(
    V5E, name="colab-tpu", host_bytes=47 * GiB, disk_bytes=200 * GiB, disk_bandwidth=200e6
)

_NAMED = {each.name.lower(): each for each in (COLAB, COLAB_TPU, T4, L4, A100, H100, V5E, V6E, CPU)}
_ON_COLAB = {T4: COLAB, V5E: COLAB_TPU}
_KINDS = {r"t4": T4, r"l4": L4, r"a100": A100, r"h100": H100, r"v5 ?(e|lite)": V5E}
_KINDS[r"v6 ?(e|lite)"] = V6E


def typical(platform: str) -> Hardware:
    """A typical record for the platform, for a function that is lowered with no device at hand."""
    return {"cpu": CPU, "tpu": V5E}.get(platform, TYPICAL)


def hardware_for(given: Hardware | str | None, device: Device) -> Hardware:
    """The record that a caller gave or named, or else the one for the device's kind."""
    if isinstance(given, Hardware):
        return given
    if given is not None:
        if not (isinstance(given, str) and given.lower() in _NAMED):
            names = ", ".join(repr(each.name) for each in _NAMED.values())
            raise UsageError(f"hardware={given!r} is not known. Give {names}, or an ab.Hardware.")
        return _NAMED[given.lower()]
    if backend.is_host_memory(device):
        return CPU
    kind = device.device_kind.lower()
    card = next((each for name, each in _KINDS.items() if re.search(rf"\b{name}\b", kind)), TYPICAL)
    # Kaggle builds on Colab's image, and so has its tag, but on a machine with far more RAM.
    is_colab = "COLAB_RELEASE_TAG" in os.environ and "KAGGLE_KERNEL_RUN_TYPE" not in os.environ
    return _ON_COLAB.get(card, card) if is_colab else card
