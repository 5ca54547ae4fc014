"""Every error is an `AccelbufError`, and also the built-in that a caller would catch."""


class AccelbufError(Exception):
    """Base of all accelbuf errors."""


class OutOfBudgetError(AccelbufError, MemoryError):
    """A request does not fit the budget, or the device itself ran out."""


class BufferFreedError(AccelbufError, RuntimeError):
    """The buffer was freed, donated or lost, or its pool is closed."""


class LayoutError(AccelbufError, ValueError):
    """A shape, strides or a view cannot be used as asked."""


class DTypeError(AccelbufError, TypeError):
    """A value or element type cannot be used as asked."""


class StorageError(AccelbufError, OSError):
    """A file is missing, damaged, changed or cannot be written."""


class MissingFileError(StorageError, FileNotFoundError):
    """A `StorageError` that `except FileNotFoundError` catches too."""


class BadIndexError(AccelbufError, IndexError):
    """An index that NumPy would refuse, or of a kind that buffers do not take."""


class UsageError(AccelbufError, ValueError):
    """An argument is wrong."""


class StateError(AccelbufError, RuntimeError):
    """The arguments are valid, but the state of the buffer or pool does not allow the call."""
