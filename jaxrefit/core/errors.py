"""The errors that jaxrefit raises."""


class RefitError(Exception):
    """Base of every error that jaxrefit raises on bad input or data."""


class InputError(RefitError, ValueError):
    """An argument that jaxrefit cannot use."""


class MismatchError(RefitError, ValueError):
    """Weights that are not the ones a delta or a version describes."""


class CorruptError(RefitError, ValueError):
    """Stored bytes that are damaged, cut short, or of a format this release cannot read."""


class StoreError(RefitError, OSError):
    """A read or a write that the object store did not carry out."""
