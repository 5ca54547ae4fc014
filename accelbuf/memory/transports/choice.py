"""Chooses between the CPU's transport and the accelerator's."""

from accelbuf.compat import backend
from accelbuf.compat.backend import Device
from accelbuf.hardware import Hardware
from accelbuf.memory.transports.accelerator import ACCELERATOR_TRANSPORT
from accelbuf.memory.transports.base import Transport
from accelbuf.memory.transports.cpu import CPU_TRANSPORT


def transport_for(hardware: Hardware, device: Device) -> Transport:
    """The transport for `device`. A CPU rehearses an accelerator's if `hardware` describes one."""
    is_cpu = backend.is_host_memory(device) and not hardware.accelerator
    return CPU_TRANSPORT if is_cpu else ACCELERATOR_TRANSPORT
