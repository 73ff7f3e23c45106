"""The variable type for values that a module can compute again."""

from flax import nnx


class ModuleCaches(nnx.Cache):
    """A table that a module derives from its configuration, such as rotary frequencies.

    Like any ``nnx.Cache`` it is not trained, digested or published. Having its own type, it can be
    filtered apart from a key-value cache: ``nnx.state(model, ModuleCaches)``.
    """
