"""Ready-made transforms for ``Publisher(export=...)``, from a trainer's weights to a server's."""

from jaxrefit.export.basic import cast, chain
from jaxrefit.export.surgeries import adapters, fold_lora, quantize

__all__ = ["adapters", "cast", "chain", "fold_lora", "quantize"]
