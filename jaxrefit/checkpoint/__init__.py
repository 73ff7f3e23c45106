"""Checkpoints that load on any mesh and never load wrong, and Hugging Face directories."""

from jaxrefit.checkpoint.hf_load import list_hf, load_hf
from jaxrefit.checkpoint.hf_names import HFTensor
from jaxrefit.checkpoint.hf_save import save_hf

__all__ = ["HFTensor", "list_hf", "load_hf", "save_hf"]
