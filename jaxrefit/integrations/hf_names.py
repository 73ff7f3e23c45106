"""Renames a framework's weights to Hugging Face tensors, by a table with a row for each leaf."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
from flax import traverse_util

import jaxrefit as jr
from jaxrefit import export as ex

_PROBLEMS_SHOWN = 8


class Row(NamedTuple):
    """How one leaf becomes Hugging Face tensors.

    Attributes:
        names: The tensor's name. With a list, the leaf's first axis has a slice for each name.
        axes: For a matrix, a letter for each axis: ``i`` for an input and ``o`` for an output. The
            tensor is ``[outputs, inputs]``. If it is empty, the leaf keeps its shape.
        edit: Changes the leaf first.
    """

    names: str | list[str]
    axes: str = ""
    edit: Callable[[jax.Array], jax.Array] | None = None


Table = dict[str, Row]


def nested_under(source: str, target: str, table: Table) -> Table:
    """The rows of ``table``, with a prefix for the leaves' names and another for the tensors'."""

    def prefixed(names: str | list[str]) -> str | list[str]:
        return target + names if isinstance(names, str) else [target + name for name in names]

    return {source + leaf: row._replace(names=prefixed(row.names)) for leaf, row in table.items()}


def by_name(weights: Any) -> dict[str, Any]:
    """The leaves of a module, a state or a pytree, by their dotted names."""
    return traverse_util.flatten_dict(ex.rename({"*": "*"})(weights), sep=".")


def check_leaves(leaves: Collection[str], expected: Collection[str], model: str) -> None:
    """Refuses weights that have other leaves than ``model`` should."""
    problems = [f"{name}: has no Hugging Face name" for name in leaves if name not in expected]
    problems += [f"{name}: is not in the given weights" for name in expected if name not in leaves]
    if problems:
        shown = problems[:_PROBLEMS_SHOWN]
        if len(problems) > len(shown):
            shown.append(f"and {len(problems) - len(shown)} more")
        raise jr.MismatchError(
            f"to_hf: the given weights are not those of {model}:\n  "
            + "\n  ".join(shown)
            + "\nPass all the weights of the model that to_hf was given. To leave out a leaf that "
            "the server does not use, put export.rename({name: None}) before to_hf."
        )


def to_tensors(leaves: Mapping[str, Any], table: Table, model: str) -> dict[str, Any]:
    """Nested dicts of the tensors. ``model`` says which model the table describes, for errors."""
    check_leaves(leaves, table, model)
    tensors = {}
    for name, row in table.items():
        leaf = leaves[name]
        is_stacked = not isinstance(row.names, str)
        if row.axes and leaf.ndim != len(row.axes) + is_stacked:
            raise jr.MismatchError(
                f"to_hf: {name}: expected {len(row.axes) + is_stacked} axes in {model}, found the "
                f"shape {leaf.shape}."
            )
        if row.edit is not None:
            is_abstract = isinstance(leaf, jax.ShapeDtypeStruct)
            leaf = jax.eval_shape(row.edit, leaf) if is_abstract else row.edit(leaf)
        if isinstance(row.names, str):
            tensors[row.names] = _matrix(leaf, row.axes)
        elif leaf.shape[0] == len(row.names):
            slices = ex.unstack("leaf")({"leaf": leaf})["leaf"]
            tensors |= {to: _matrix(slices[str(n)], row.axes) for n, to in enumerate(row.names)}
        else:
            raise jr.MismatchError(
                f"to_hf: {name}: expected {len(row.names)} slices on the first axis in {model}, "
                f"found the shape {leaf.shape}."
            )
    return traverse_util.unflatten_dict(tensors, sep=".")


def _matrix(leaf: Any, axes: str) -> Any:
    if not axes:
        return leaf
    outputs, inputs = _axes_of(axes, "o"), _axes_of(axes, "i")
    shape = [math.prod(leaf.shape[axis] for axis in side) for side in (outputs, inputs) if side]
    return ex.reshape("*", shape)(ex.transpose("*", outputs + inputs)(leaf))


def _axes_of(axes: str, letter: str) -> list[int]:
    return [axis for axis, found in enumerate(axes) if found == letter]
