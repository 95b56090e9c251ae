"""The exceptions that linattn raises."""


class Error(Exception):
    """Base of every linattn error."""


class InputError(Error, ValueError):
    """An argument was refused. Nothing was launched."""


class BackendError(Error):
    """A device is absent, or its driver failed."""


class OutOfMemoryError(BackendError):
    """The device could not provide the memory that a call needs."""


class StateError(Error):
    """A state or state file cannot do what was asked. The state is unchanged."""


class SliceError(InputError, IndexError):
    """An index does not fit an `Array`. As an `IndexError` it also ends a loop over the rows."""


class HalfDoneError(BackendError):
    """A driver failed after it had accepted some of a step's launches."""


class MissingExtraError(Error, ImportError):
    """A feature needs packages that a plain install leaves out."""
