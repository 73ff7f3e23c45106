"""Training on exactly the weights that a quantizing export will give."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from jaxrefit.checkpoint.hf_names import Names, Piece, pieces_of
from jaxrefit.core.errors import InputError, MismatchError, one_sided
from jaxrefit.files.access import resolve
from jaxrefit.files.buckets import PathLike
from jaxrefit.hf.dequantized import DequantizingReader
from jaxrefit.infra.forward import set_roundings
from jaxrefit.infra.layers import Layer, choose_layers, known_weights
from jaxrefit.infra.quantization import OWN_BLOCK_SIZE, QuantizationMethod, check_quantization
from jaxrefit.infra.quantizers import Quantizer, Scales, for_checkpoint
from jaxrefit.infra.rounding import Rounding, matrices_shape
from jaxrefit.infra.surgery import M, Pattern, operate


def fake_quantize_layers(
    model: M,
    /,
    *,
    method: QuantizationMethod | str | None = QuantizationMethod.INT8,
    block_size: int = OWN_BLOCK_SIZE,
    quantization_pattern: Pattern | None = None,
    like: PathLike | None = None,
    names: Names = None,
    copy: bool = False,
) -> M:
    """Returns a model whose chosen layers keep float weights, but compute as quantized ones.

    A layer reads exactly the weight that ``export.quantize`` gives with the same options, and the
    gradient passes straight through the rounding. An adapter is folded in before the rounding. The
    weights keep their paths, so optimizers, checkpoints and exports see the floats.

    >>> from flax import nnx
    >>> from jaxrefit import quantize_linear_layers
    >>> layer = fake_quantize_layers(nnx.Linear(64, 32, rngs=nnx.Rngs(0)), method="mxfp4")
    >>> served = quantize_linear_layers(layer, method="mxfp4")
    >>> bool((layer.kernel[...] == served.kernel[...]).all())
    True

    Args:
        model: It is left unchanged. A layer that had this surgery before takes the new options.
        method: As for ``quantize_linear_layers``. None or ``"none"`` takes fake quantization off.
        block_size: As for ``quantize_linear_layers``.
        quantization_pattern: Chooses layers by path. None takes every linear layer, or with
            ``like`` every weight that the checkpoint quantizes.
        like: A quantized Hugging Face directory, in the place of ``method`` and ``block_size``.
            The layers then read what ``export.quantize_like`` gives, and hold its scales.
        names: With ``like``, maps a weight's path to its tensors, as for ``checkpoint.load_hf``.
        copy: Also copies the arrays, so that donating the result spares ``model``.
    """
    has_options = method is not QuantizationMethod.INT8 or block_size is not OWN_BLOCK_SIZE
    if like is not None and has_options:
        raise InputError("like: the checkpoint sets the format, so pass no method or block_size.")
    if like is None and names is not None:
        raise InputError("names: expected like= as well, the checkpoint that has those tensors.")
    method, block_size = check_quantization(method, block_size)
    with operate(model, copy=copy) as result:
        if quantization_pattern is None and (like is not None or method == "none"):
            layers = [Layer.at(*weight) for weight in known_weights(result)]
        else:
            layers = choose_layers(result, quantization_pattern, "quantization_pattern")
        # Of layers that share a weight, the first decides, as in `quantize_linear_layers`.
        layers = list({id(layer.weight): layer for layer in reversed(layers)}.values())
        if like is not None:
            with DequantizingReader(resolve(like)) as files:
                tensors = _tensors_of(layers, files, names, is_all=quantization_pattern is None)
                roundings = [(layer, _following(layer, pieces, files)) for layer, pieces in tensors]
        elif method != "none":
            roundings = [(layer, Rounding.of_method(layer, method, block_size)) for layer in layers]
        else:
            roundings = []
        set_roundings(result, [(layer, None) for layer in layers])
        for layer, _ in roundings:
            layer.dense_variable("fake-quantize")
        set_roundings(result, roundings)
    return result


def _tensors_of(
    layers: list[Layer], files: DequantizingReader, names: Names, *, is_all: bool
) -> list[tuple[Layer, list[Piece]]]:
    """The layers whose weights the checkpoint quantizes, each with the tensors that fill it."""
    found = []
    unused = set(files.quantized)
    asked = set()
    for layer in layers:
        for path in layer.site.paths:
            pieces = pieces_of(names, ".".join((*path, layer.attribute)), layer.weight.shape)
            tensors = {piece.name for piece in pieces}
            asked |= tensors
            if not tensors.isdisjoint(files.quantized):
                found.append((layer, pieces))
                unused -= tensors
                break
    if not found or (unused and is_all):
        raise MismatchError(
            f"{files.directory}: expected a layer for each quantized weight:"
            f"{one_sided(unused, 'no layer takes it', asked)}\nMap the paths with names=, describe "
            "other layers with jr.register_layer, or choose some with quantization_pattern."
        )
    return found


class _Placed(NamedTuple):
    """A tensor's part of a weight that is seen in its ``matrices_shape``.

    Attributes:
        matrices: For each matrix of the part, its number among the weight's.
        lines: For the outputs and for the inputs, the part's indices in the weight.
        is_transposed: Whether the tensor has its inputs first.
    """

    matrices: np.ndarray
    lines: tuple[np.ndarray, np.ndarray]
    is_transposed: bool


def _following(layer: Layer, pieces: list[Piece], files: DequantizingReader) -> Rounding:
    """The rounding with the checkpoint's format, and with its scales moved to the layer's axes."""
    shape = matrices_shape(layer)
    places = [_placed(layer, piece, files) for piece in pieces]
    quantizers = {_quantizer(x, place, files) for x, place in zip(pieces, places, strict=True)}
    if len(quantizers) > 1 or None in quantizers:
        raise MismatchError(
            f"{layer.name}: expected one format for all of it, but its tensors, such as "
            f"{pieces[0].name}, differ in that. Keep them in separate weights."
        )
    quantizer = quantizers.pop()
    assert quantizer is not None

    counts = quantizer.scales_shape(shape)
    blocks = np.empty((math.prod(shape[:-2]), *counts[-2:]), quantizer.scale_dtype)
    global_scales = np.empty((len(blocks), counts[-2], 1), np.float32)
    for piece, place in zip(pieces, places, strict=True):
        own, global_scale = files.scales(piece.name)
        lines = piece.in_tensor[-2:]
        lengths = files.tensors[piece.name].shape[-2:]
        if place.is_transposed:
            own = own.mT
            lines = lines[::-1]
            lengths = lengths[::-1]
        sources = []
        targets = []
        for axis, size in enumerate(quantizer.block):
            there = np.asarray(lines[axis])
            here = place.lines[axis]
            if not _same_blocks(there, lengths[axis], here, shape[axis - 2], size):
                raise MismatchError(
                    f"{layer.name}: expected whole blocks of {size} from {piece.name}, but it is "
                    "cut or joined within a block. Keep that tensor in a weight of its own."
                )
            sources.append(there[::size] // size)
            targets.append(here[::size] // size)
        own = own[np.ix_(*piece.in_tensor[:-2], *sources)]
        blocks[np.ix_(place.matrices, *targets)] = own.reshape(-1, *own.shape[-2:])
        if global_scale is not None:
            global_scales[np.ix_(place.matrices, targets[0])] = global_scale
    held = Scales(blocks.reshape(counts))
    if quantizer.rule == "nvfp4":
        held = held._replace(matrices=global_scales.reshape(*counts[:-1], 1))
    return Rounding(layer, quantizer, held)


def _quantizer(piece: Piece, place: _Placed, files: DequantizingReader) -> Quantizer | None:
    if piece.name not in files.quantized:
        return None
    quantizer = for_checkpoint(files.quantized[piece.name])
    block = quantizer.block[::-1] if place.is_transposed else quantizer.block
    # A weight may join tensors whose global scales differ, so each row has one of its own.
    return dataclasses.replace(quantizer, block=block, matrix_axes=(-1,))


def _placed(layer: Layer, piece: Piece, files: DequantizingReader) -> _Placed:
    """Sends the weight's own indices through the piece, and reads where they arrive."""
    stored = files.tensors.get(piece.name)
    box = piece.in_tensor
    is_inside = stored is not None and len(box) == len(stored.shape) > 1
    if stored is None or not is_inside or piece.stops_short(stored.shape):
        raise MismatchError(f"{layer.name}: {piece.name} does not fit it, as {stored or 'absent'}.")
    if any(indices[-1] >= length for indices, length in zip(box, stored.shape, strict=True)):
        raise MismatchError(f"{layer.name}: {piece.name} is too small for it, as {stored}.")

    grid = np.ix_(*piece.in_leaf)

    def arrivals(axes: list[int]) -> np.ndarray:
        flat = np.zeros((), np.int32)
        for axis in axes:
            flat = flat * layer.weight.shape[axis] + grid[axis].astype(np.int32)
        return piece.to_tensor(np.broadcast_to(flat, [len(x) for x in piece.in_leaf]))

    corner = (0,) * (len(box) - 2)
    matrices = arrivals([*layer.stack_axes, *layer.axes("b")])
    outputs = arrivals(layer.axes("o"))[corner]
    inputs = arrivals(layer.axes("i"))[corner]
    is_transposed = bool(np.ptp(outputs[0]) or np.ptp(inputs[:, 0]))
    if is_transposed:
        outputs = outputs.T
        inputs = inputs.T
    edges = (outputs[0], inputs[:, 0], matrices[corner][0], matrices[corner][:, 0])
    if any(np.ptp(edge) for edge in edges):
        raise MismatchError(
            f"{layer.name}: expected the last two axes of {piece.name} to be its inputs and its "
            "outputs, found them mixed with others. Check the HFTensor that names= gives."
        )
    return _Placed(matrices[..., 0, 0].ravel(), (outputs[:, 0], inputs[0]), is_transposed)


def _same_blocks(
    there: np.ndarray, their_length: int, here: np.ndarray, our_length: int, size: int
) -> bool:
    """Whether these indices of a tensor and of a weight are whole blocks of both."""
    if size == 1:
        return True
    is_run = (np.diff(there) == 1).all() and (np.diff(here) == 1).all()
    starts_well = there[0] % size == 0 and here[0] % size == 0
    ends_both = there[-1] + 1 == their_length and here[-1] + 1 == our_length
    return bool(is_run and starts_well and (len(here) % size == 0 or ends_both))
