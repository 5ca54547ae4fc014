"""Which transport a machine takes."""

from accelbuf.compat import backend
from accelbuf.compat.backend import Device
from accelbuf.hardware import Hardware
from accelbuf.memory.transports.accelerator import ACCELERATOR_TRANSPORT
from accelbuf.memory.transports.base import Transport
from accelbuf.memory.transports.cpu import CPU_TRANSPORT


def transport_for(hardware: Hardware, device: Device) -> Transport:
    """A CPU that is given an accelerator's record rehearses the accelerator's transport."""
    is_cpu = backend.is_host_memory(device) and not hardware.accelerator
    return CPU_TRANSPORT if is_cpu else ACCELERATOR_TRANSPORT
