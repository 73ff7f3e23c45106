"""Reads a quantized Hugging Face directory as if it held floats."""

import numpy as np

from jaxrefit.core.boxes import Box, slices, whole
from jaxrefit.core.dtypes import DTYPES
from jaxrefit.files.buckets import PathLike
from jaxrefit.files.safetensors_io import TensorInfo
from jaxrefit.hf.directory import Reader, read_config
from jaxrefit.hf.quantized import StoredWeight, is_calibration, quantized_weights

_LEVELS = {
    "int4": np.arange(-8, 8, dtype=np.float32),
    "e2m1": np.arange(16, dtype=np.uint8).view(DTYPES["float4_e2m1fn"]).astype(np.float32),
}


class DequantizingReader(Reader):
    """Its ``tensors`` are the float weights, and the quantized ones among them are float32.

    Attributes:
        config: The content of ``config.json``.
        stored: The tensors that the files really hold.
        quantized: How each quantized weight is stored.
    """

    def __init__(self, directory: PathLike) -> None:
        super().__init__(directory)
        self.stored = self.tensors
        try:
            self.config = read_config(self.directory)
            self.quantized = quantized_weights(self.config, self.stored, str(self.directory))
        except BaseException:
            self.close()
            raise
        parts = {name for weight in self.quantized.values() for name in weight.names}
        self.tensors = {}
        for name, info in self.stored.items():
            if name not in parts and not is_calibration(name):
                self.tensors[name] = info
        for name, weight in self.quantized.items():
            self.tensors[name] = TensorInfo(weight.shape, DTYPES["float32"])

    def view(self, name: str) -> np.ndarray:
        return self.view_box(name, whole(self.tensors[name].shape))

    def view_box(self, name: str, box: Box) -> np.ndarray:
        if name not in self.quantized:
            return super().view_box(name, box)
        # One matrix at a time, since the experts of a layer may take many GB as floats.
        values = np.empty([len(indices) for indices in box], np.float32)
        for position in np.ndindex(values.shape[:-2]):
            index = tuple(indices[n] for indices, n in zip(box, position, strict=False))
            values[position] = self._matrix(self.quantized[name], index)[slices(box[-2:])]
        return values

    def scales(self, name: str) -> tuple[np.ndarray, np.ndarray | None]:
        """A weight's block scales and its global scale, as stored, but with the weight's axes."""
        weight = self.quantized[name]
        blocks = self.read(weight.scales)
        if weight.global_scale is not None:
            return blocks, self.read(weight.global_scale).reshape(1, 1)
        return blocks.mT if weight.is_transposed else blocks, None

    def _matrix(self, weight: StoredWeight, index: tuple[int, ...]) -> np.ndarray:
        codes = self._stored_part(weight.codes, index)
        scales = self._stored_part(weight.scales, index)
        if scales.dtype == np.uint8:
            scales = scales.view(DTYPES["float8_e8m0fnu"])
        scales = scales.astype(np.float32)
        if weight.global_scale is not None:
            scales /= self.read(weight.global_scale).reshape(())
        if weight.scheme.startswith("fp8"):
            levels = codes.astype(np.float32)
        else:
            pairs = codes.view(np.uint8)  # Files are little-endian, so an int32 is four of these.
            nibbles = np.stack([pairs & 15, pairs >> 4], -1).reshape(len(codes), -1)
            levels = _LEVELS["int4" if weight.scheme == "int4" else "e2m1"][nibbles]
        if weight.is_transposed:
            levels = levels.T
            scales = scales.T
        rows = np.arange(levels.shape[0]) // weight.block[0]
        columns = np.arange(levels.shape[1]) // weight.block[1]
        levels *= scales[:, columns][rows]
        return levels

    def _stored_part(self, name: str, index: tuple[int, ...]) -> np.ndarray:
        rest = self.stored[name].shape[len(index) :]
        box = (*(range(n, n + 1) for n in index), *whole(rest))
        return super().view_box(name, box).reshape(rest)
