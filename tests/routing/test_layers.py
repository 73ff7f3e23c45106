import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import jaxrefit as jr
from jaxrefit.routing import TopK, record_routes, replay_routes
from tests import support
from tests.compiling import (
    cheap_module,  # noqa: F401
    quick_jit,
)
from tests.routing import runs
from tests.routing.moe import LAYERS, Model, forward, gradients, random_routes, random_tokens

TOKENS, ROUTES = random_tokens(4, 6), random_routes(4, 6, LAYERS)


def oracle(routers, model, routes=None):
    """The model's logits and routes, written with indexing and nothing of jaxrefit."""
    embed = model.embed.get_value()
    x = embed[TOKENS] + 0.5 * embed[TOKENS].cumsum(axis=1)
    used = []
    for n, (router, layer) in enumerate(zip(routers, model.layers, strict=True)):
        scores = x @ router
        used.append(jnp.argsort(-scores)[..., :2] if routes is None else routes[:, :, n])
        gates = jax.nn.softmax(jnp.take_along_axis(scores, used[-1], -1))
        experts = jnp.asarray(layer.experts.get_value())[used[-1]]
        x = x + (gates[..., None] * jnp.tanh(jnp.einsum("bsd,bskdh->bskh", x, experts))).sum(2)
    logits = x @ embed.T
    return jnp.square(logits).mean(), (logits, jnp.stack(used, axis=2))


@pytest.fixture(scope="module")
def expected():
    """For the model's own routes and for ROUTES: the routers' gradients, logits and routes."""
    model = Model()
    routers = np.stack([layer.router.get_value() for layer in model.layers])
    both = quick_jit(
        lambda: [jax.grad(oracle, has_aux=True)(routers, model, r) for r in (None, ROUTES)]
    )
    return [(gradient, *rest) for gradient, rest in both()]


@pytest.mark.parametrize("style", ["list", "scan remat"])
def test_recording_gives_each_layers_own_choice(style, expected):
    logits, used = forward(Model(style), TOKENS)
    np.testing.assert_array_equal(used, expected[0][2], strict=True)
    np.testing.assert_allclose(logits, expected[0][1], atol=1e-4)


@pytest.mark.parametrize("style", ["flat", "remat", "scan remat"])
def test_the_backward_pass_uses_the_replayed_routes(style, expected):
    found, used = gradients(Model(style), TOKENS, ROUTES)
    routers = np.stack(
        jax.tree.leaves(nnx.filter_state(nnx.state(found), nnx.PathContains("router")))
    )
    np.testing.assert_array_equal(used, ROUTES)
    np.testing.assert_allclose(routers.reshape(LAYERS, 16, 8), expected[1][0], atol=1e-4)
    assert np.abs(expected[1][0] - expected[0][0]).max(axis=(1, 2)).min() > 0.01


def test_plain_jax_transforms_replay_but_refuse_to_record(expected):
    def replayed(model, routes):
        with replay_routes(model, routes):
            return model(TOKENS)

    model = Model("lax.scan")
    np.testing.assert_allclose(quick_jit(replayed)(model, ROUTES), expected[1][1], atol=1e-4)
    with pytest.raises(jr.RefitError, match=r"no routes came back from layers\.top_k"):
        forward(model, TOKENS)
    top_k = TopK(1)
    with pytest.raises(jr.RefitError, match="cannot return"), record_routes(top_k):
        jax.eval_shape(lambda x: top_k(x), np.ones(3))


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_routes_may_be_split_otherwise_than_tokens(axis_type, expected):
    with jax.set_mesh(support.mesh((2, 2), axis_type)):
        tokens, routes = jax.device_put((TOKENS, ROUTES), (jax.P("x"), jax.P("y", "x")))
        found, used = gradients(Model("scan remat"), tokens, routes)
    np.testing.assert_array_equal(used, ROUTES)
    np.testing.assert_allclose(found.layers.router.get_value(), expected[1][0], atol=1e-4)


def test_a_router_may_flatten_tokens_that_explicit_axes_split():
    @quick_jit
    def replayed(scores, routes):
        top_k = TopK(2)
        with replay_routes(top_k, routes), record_routes(top_k) as recording:
            _, indices = top_k(scores)
        return indices, recording.routes

    scores = jax.device_put(np.zeros((24, 8), np.float32), support.sharding((2, 2), "x"))
    routes = jax.device_put(ROUTES[:, :, :1], support.sharding((2, 2), None, "y"))
    flat, recorded = replayed(scores, routes)
    np.testing.assert_array_equal(flat, ROUTES[:, :, 0].reshape(24, 2))
    np.testing.assert_array_equal(recorded, routes)
    eager = jr.routing.replay_top_k(scores, 2, np.asarray(flat))[1]
    assert eager.sharding.is_equivalent_to(scores.sharding, 2)


def test_a_bf16_decode_loop_differs_from_a_float32_trainer_until_it_is_replayed():
    @quick_jit
    def decode(model, tokens):
        def step(carry):
            at, buffer = carry
            with record_routes(model) as recording:
                model(jax.lax.dynamic_slice_in_dim(tokens, at, 1, axis=1))
            return at + 1, jax.lax.dynamic_update_slice_in_dim(buffer, recording.routes, at, 1)

        start = 0, jnp.zeros((*tokens.shape, LAYERS, 2), jnp.int32)
        return jax.lax.while_loop(lambda carry: carry[0] < tokens.shape[1] - 1, step, start)[1]

    trainer, tokens = Model("alone"), np.arange(512).reshape(64, 8)
    server = jax.tree.map(lambda x: x.astype(support.BF16), trainer)
    routes = jr.routing.finish_routes(decode(server, tokens), tokens >= 0, num_experts=8)
    assert 0 < jr.routing.compare_routes(routes, forward(trainer, tokens)[1]).differing < 0.2
    assert jr.routing.compare_routes(routes, forward(trainer, tokens, routes)[1]).differing == 0


def test_trace_calls_leave_the_program_as_it_was_when_tracing_is_off(monkeypatch, tmp_path):
    runs.switch_on(monkeypatch, tmp_path / "trace")
    monkeypatch.setenv("JAXREFIT_R3_TRACE", "0")

    def program(with_calls):
        def step(model, routes):
            logits, used = forward.__wrapped__(model, TOKENS, routes)
            if with_calls:
                data = {"routed_experts": routes, "input_lengths": runs.LENGTHS}
                jr.routing.trace_tq_fetch_payload(stage="train", keys=list("abcd"), data=data)
                with jr.routing.r3_trace_stage("train"):
                    jr.routing.trace_replay(routes=routes, used=used)
            return logits

        return jax.jit(step).lower(Model(), ROUTES).as_text()

    assert program(True) == program(False)
    assert not (tmp_path / "trace").exists()


def test_a_top_k_adds_nothing_to_the_weights(tmp_path):
    model = Model("scan")
    layers = {name: getattr(model.layers, name).get_value() for name in ("router", "experts")}
    plain, graph = {"embed": model.embed.get_value(), "layers": layers}, nnx.graphdef(model)
    with replay_routes(model, ROUTES):
        report = jr.Publisher(tmp_path).publish(model)
        jax.eval_shape(lambda model: model(TOKENS), model)
    assert report.total == sum(x.size for x in jax.tree.leaves(plain))
    with pytest.raises(ZeroDivisionError), replay_routes(model, ROUTES), record_routes(model):
        _ = 1 / 0
    assert nnx.graphdef(model) == graph
    assert len(jax.tree.leaves(model)) == len(nnx.to_flat_state(nnx.state(model))) == 3


def test_layers_follow_natural_order_around_those_with_an_index():
    model = nnx.Dict(layer_10=TopK(1), layer_2=TopK(1), a=TopK(1, layer_index=1))
    with replay_routes(model, np.array([[5], [6], [7]])):
        found = {name: top_k(np.zeros(8))[1].item() for name, top_k in model.items()}
    assert found == {"layer_2": 5, "a": 6, "layer_10": 7}


def test_stacks_built_by_vmap_interleave():
    @nnx.vmap
    def build(_):
        return nnx.List([TopK(1, layer_index=range(n, 4, 2)) for n in (0, 1)])

    @nnx.scan(in_axes=0, out_axes=0, length=2)
    def apply(pair):
        return [top_k(np.zeros(8))[1][0] for top_k in pair]

    model, routes = build(np.arange(2)), np.array([[4], [5], [6], [7]])
    with replay_routes(model, routes), record_routes(model) as recording:
        assert np.array(apply(model)).tolist() == [[4, 6], [5, 7]]
    np.testing.assert_array_equal(recording.routes, routes)


@pytest.mark.parametrize(
    ("model", "routes", "message"),
    [
        (nnx.Dict(), ROUTES, "found none"),
        (TopK(2), ROUTES, r"\(L, K\) = \(1, 2\)"),
        (TopK(2), np.zeros((4, 1, 2), int), r"routes\[0, 0\]: expected distinct"),
        (nnx.List([TopK(1), TopK(2)]), ROUTES, "one k"),
        (nnx.List([TopK(2), TopK(2, layer_index=2)]), ROUTES, "each of 0 to 1 once"),
    ],
)
def test_routes_that_do_not_fit_the_model_are_refused(model, routes, message):
    with pytest.raises(jr.RefitError, match=message), replay_routes(model, routes):
        pass


def test_a_recording_covers_one_finished_pass():
    top_k = TopK(1)
    with record_routes(top_k) as recording:
        top_k(np.zeros(8))
        with pytest.raises(jr.RefitError, match="found a second"):
            top_k(np.zeros(8))
        with pytest.raises(jr.RefitError, match="after the `with` block"):
            _ = recording.routes
        with pytest.raises(jr.RefitError, match="already inside"), record_routes(top_k):
            pass
    assert recording.routes.tolist() == [[0]]


@pytest.mark.parametrize("transform", [jax.jit, jax.checkpoint])
def test_a_cached_function_cannot_skip_the_routes_unnoticed(transform):
    top_k, scores, routes = TopK(1), np.arange(8.0), np.array([[3]])
    closure = transform(lambda scores: top_k(scores))
    pure = transform(lambda top_k, scores: top_k(scores))
    closure(scores)
    with pytest.raises(jr.RefitError, match="never took"), replay_routes(top_k, routes):
        assert closure(scores)[1] == 7
    for expert in (3, 4):  # The second comes from the cache too.
        with replay_routes(top_k, np.array([[expert]])):
            assert pure(top_k, scores)[1] == expert
