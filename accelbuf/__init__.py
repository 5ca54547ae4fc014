"""Control of accelerator memory for JAX: run a function over more data than the device holds."""

from accelbuf.bounding.bounded import bounded
from accelbuf.buffers.buffer import OwnedDeviceTensor, TPUTensorBuffer, is_array
from accelbuf.buffers.cached import CachedTensor
from accelbuf.buffers.quantizing import quantize
from accelbuf.dtypes import TPUDataType
from accelbuf.errors import (
    AccelbufError,
    BufferFreedError,
    DTypeError,
    LayoutError,
    OutOfBudgetError,
    StorageError,
)
from accelbuf.formats.load import load
from accelbuf.formats.orbax import orbax_handler
from accelbuf.formats.save import save
from accelbuf.hardware import Hardware
from accelbuf.integrations.keras import keras
from accelbuf.integrations.plan import plan
from accelbuf.layout.blocks import BlockQuantFact
from accelbuf.memory.allocator.storage import Residency
from accelbuf.notebook.extension import load_ipython_extension
from accelbuf.notebook.report import reclaim, report
from accelbuf.planning.ir.program import FreeOp, TensorId
from accelbuf.pool import MemoryPool
from accelbuf.run.freeing import free
from accelbuf.run.jit import inplace, jit
from accelbuf.run.plan_record import Plan
from accelbuf.run.tape import Tape

__all__ = [
    "AccelbufError",
    "BlockQuantFact",
    "BufferFreedError",
    "CachedTensor",
    "DTypeError",
    "FreeOp",
    "Hardware",
    "LayoutError",
    "MemoryPool",
    "OutOfBudgetError",
    "OwnedDeviceTensor",
    "Plan",
    "Residency",
    "StorageError",
    "TPUDataType",
    "TPUTensorBuffer",
    "Tape",
    "TensorId",
    "bounded",
    "free",
    "inplace",
    "is_array",
    "jit",
    "keras",
    "load",
    "load_ipython_extension",
    "orbax_handler",
    "plan",
    "quantize",
    "reclaim",
    "report",
    "save",
]
