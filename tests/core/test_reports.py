"""The reports of the surgeries, checkpoints, routing and feeds are tables in a notebook."""

from xml.etree import ElementTree

import jax
import numpy as np
import pytest
from flax import nnx
from IPython.core.formatters import DisplayFormatter

import jaxrefit as jr

MODEL = nnx.eval_shape(lambda: nnx.Sequential(nnx.Linear(8, 4, rngs=nnx.Rngs(0))))
X = jax.ShapeDtypeStruct((8,), "float32")
ROUTES = np.tile([3, 2], (1, 4, 1, 1))


def contents(directory):
    jr.save_checkpoint(directory, {"step": 7})
    return jr.checkpoint.list_checkpoint(directory)


def written(directory):
    jr.checkpoint.save_hf(directory / "model", {"w": np.zeros(4, np.float32)})
    feed = jr.export.Feed(directory / "feed", directory / "model", format="vllm")
    return feed.write({"w": np.float32([0, 0, 0, 1])})


def compared(_):
    return jr.compare_remat_policies(lambda model, x: model(x), MODEL, X, policies=["none"])


@pytest.mark.parametrize(
    ("make", "row"),
    [
        (lambda _: jr.trace(MODEL, X), ["flops", "68"]),
        (lambda _: jr.layer_costs(MODEL, X), ["layers.0", "68", "100.0%"]),
        (compared, ["none", "68", "+0.0%"]),
        (lambda _: jr.storage_report(jr.quantize_linear_layers(MODEL)), ["total", "", "128", "40"]),
        (contents, ["step", "7"]),
        (written, ["changed", "1 of 4 (25.000%)"]),
        (lambda _: jr.routing.compare_routes(ROUTES, ROUTES), ["tokens", "3"]),
        (jr.routing.check_trace, ["fallback share", "0.00%"]),
    ],
)
def test_a_notebook_shows_a_table(make, row, tmp_path):
    shown, _ = DisplayFormatter().format(make(tmp_path))
    page = ElementTree.fromstring(f"<div>{shown['text/html']}</div>")
    assert row in [[cell.text or "" for cell in line][: len(row)] for line in page.iter("tr")]
