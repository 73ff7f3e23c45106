import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.experimental import sparse

import jaxrefit as jr
from tests.compiling import cheaply
from tests.infra.zoo import linear, normal, run
from tests.support import abstract, assert_same_bits

FORMATS = {"bcoo": sparse.BCOO, "bcsr": sparse.BCSR, "coo": sparse.COO, "csr": sparse.CSR}
DENSE = normal(42, 6)
PRUNED = np.where(abs(DENSE) > 1.5, DENSE, np.float32(0))


def largest(matrix, kept, group):
    """By brute force: all but the ``kept`` largest of each ``group`` down a column become 0."""
    result = np.zeros_like(matrix)
    for j in range(matrix.shape[1]):
        for start in range(0, len(matrix), group):
            rows = range(start, min(start + group, len(matrix)))
            for i in sorted(rows, key=lambda i: -abs(matrix[i, j]))[:kept]:
                result[i, j] = matrix[i, j]
    return result


@pytest.mark.parametrize("kind", FORMATS)
def test_the_default_loses_nothing_and_reports_real_bytes(kind, caplog):
    params = {"layers": [{"w": PRUNED, "bias": DENSE[0]}], "ids": np.ones((2, 2), np.int32)}
    with caplog.at_level(logging.INFO):
        result = jr.apply_sparsity_to_params(params, kind)
    matrix = result["layers"][0]["w"]
    assert type(matrix) is FORMATS[kind] and matrix.nse == np.count_nonzero(PRUNED)
    assert_same_bits(matrix.todense(), PRUNED)
    assert result["ids"] is params["ids"] and params["layers"][0]["w"] is PRUNED
    assert result["layers"][0]["bias"] is params["layers"][0]["bias"]
    stored = sum(x.nbytes for x in jax.tree.leaves(matrix))
    assert jr.storage_report(result).weights == (("layers.0.w", kind, PRUNED.nbytes, stored),)
    assert str(stored) in caplog.text


@pytest.mark.parametrize("kind", ["bcoo", "bcsr"])
@cheaply()
def test_a_stack_of_unequal_matrices_comes_back(kind):
    stack = np.stack([PRUNED, 0 * PRUNED + 0, np.triu(PRUNED)]) + 0
    state = nnx.State({"w": nnx.Param(jnp.asarray(stack))})
    assert_same_bits(jr.apply_sparsity_to_params(state, kind)["w"].get_value().todense(), stack)


def test_nan_and_subnormals_are_entries():
    matrix = np.zeros((9, 9), np.float32)
    matrix[1, 2], matrix[3, 4] = np.nan, 1e-44
    assert_same_bits(jr.apply_sparsity_to_params(matrix).data, np.float32([np.nan, 1e-44]))
    assert_same_bits(jr.sparsify_layers(linear(matrix)).kernel[...], matrix)


@pytest.mark.filterwarnings("ignore:The sparse form is larger")
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"sparsity": 0.75}, largest(DENSE.reshape(-1, 1), 63, 252).reshape(42, 6)),
        ({"n_m": (3, 4)}, largest(DENSE, 3, 4)),
    ],
)
def test_pruned_arrays_keep_the_largest_and_have_static_shapes(options, expected):
    result = jr.apply_sparsity_to_params(DENSE, "csr", **options)
    assert_same_bits(result.todense(), expected)
    assert jr.apply_sparsity_to_params(abstract(DENSE), "csr", **options).data.shape == (
        result.nse,
    )


@pytest.mark.parametrize(
    ("kernel", "options", "expected"),
    [
        (PRUNED, {}, PRUNED),
        (DENSE, {"n_m": (2, 4)}, largest(DENSE, 2, 4)),
        (DENSE, {"sparsity": 0.5}, largest(DENSE, 21, 42)),
    ],
)
@cheaply()
def test_a_sparse_layer_equals_the_pruned_one_and_trains_without_regrowth(
    kernel, options, expected
):
    model, x = jr.sparsify_layers(linear(kernel), **options), normal(64, 42)
    assert_same_bits(jr.densify_layers(model).kernel[...], expected)
    np.testing.assert_allclose(run(model, x), x @ expected, atol=1e-5)
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: m(x).sum())(model))

    step(model, optimizer)
    stepped = np.where(expected != 0, expected - 0.1 * x.sum(0)[:, None], 0)
    np.testing.assert_allclose(model.kernel[...], stepped, atol=1e-5)


def test_bfloat16_is_not_accumulated_in_bfloat16():
    kernel = np.zeros((4096, 1), jnp.bfloat16)
    kernel[::4] = 1
    assert run(jr.sparsify_layers(linear(kernel)), jnp.ones(4096, jnp.bfloat16)).item() == 1024


def test_it_warns_when_sparse_is_larger():
    with pytest.warns(UserWarning, match="w takes 3,024 bytes as bcoo, and took 1,008"):
        jr.apply_sparsity_to_params({"w": DENSE})
    with pytest.warns(UserWarning, match="kernel takes 1,260 bytes") as seen:
        jr.sparsify_layers(linear(DENSE))
    assert seen[0].filename == __file__


def test_a_pattern_chooses_matrices():
    result = jr.apply_sparsity_to_params({"a": PRUNED, "b": DENSE}, pattern="a")
    assert isinstance(result["a"], sparse.BCOO) and result["b"] is DENSE


def test_the_vectors_of_a_stack_are_pruned_only_when_a_pattern_asks():
    params = dict.fromkeys(("kernel", "bias", "scale", "block64_scales"), DENSE)
    for pattern, expected in [(None, ["kernel"]), ("bias", ["bias"])]:
        result = jr.apply_sparsity_to_params(params, sparsity=0.9, pattern=pattern)
        assert [name for name, x in result.items() if x is not DENSE] == expected


def test_misuse_is_an_error():
    to_params, layer = jr.apply_sparsity_to_params, linear(DENSE)
    for call, message in [
        (lambda: to_params(PRUNED, "csc"), "sparsify_module: expected one of"),
        (lambda: to_params({"w": PRUNED[None]}, "csr"), "w: csr holds one matrix"),
        (lambda: to_params({"w": np.float64(PRUNED)}), "w: .* found float64"),
        (lambda: to_params({"bias": DENSE[0]}), "found none"),
        (lambda: to_params(to_params(PRUNED)), "found sparse ones"),
        (lambda: to_params(layer), "use sparsify_layers"),
        (lambda: to_params(abstract(DENSE)), "must be known beforehand"),
        (lambda: jr.sparsify_layers(abstract(layer)), "Pass sparsity or n_m"),
        (lambda: jr.sparsify_layers(layer, sparsity=90), "sparsity: expected a share"),
        (lambda: jr.sparsify_layers(layer, n_m=(4, 2)), r"n_m\[1\]: expected"),
        (lambda: jr.sparsify_layers(layer, n_m="2:4"), "n_m: expected two integers"),
        (lambda: jr.sparsify_layers(layer, n_m=(2, 4), sparsity=0.5), "found both"),
        (lambda: jr.densify_layers(layer), "SparseWeight, found none"),
    ]:
        with pytest.raises(jr.RefitError, match=message):
            call()
