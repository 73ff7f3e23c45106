"""The codec's compiled loops: all the work that the host does for each word or each change.

Numba compiles them for the host's own vector instructions, and they run without the GIL. They
allocate nothing, and **they check no bounds** unless their docstrings say so. A caller passes them
arrays that are large enough, and keeps alive whatever memory it names by an address.

Importing Numba takes a third of a second, so each module here is loaded at its first use.
"""

import importlib
import typing

if typing.TYPE_CHECKING:
    from jaxrefit.wire.loops import boxes, finding, golomb, hashing, planes, ranks, words

__all__ = ["boxes", "finding", "golomb", "hashing", "planes", "ranks", "words"]

if not typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")
