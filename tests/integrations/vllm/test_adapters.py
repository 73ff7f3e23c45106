"""A server with ``--enable-lora`` on two ranks: its adapter is swapped, and its base is updated."""

import threading
from concurrent import futures

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxrefit as jr
from tests.integrations.vllm import tiny, trainer
from tests.integrations.vllm.layouts import Layout
from tests.integrations.vllm.serving import Server, follow

LAYOUT = Layout(tensor=2)
TOKENS = np.random.default_rng(0).integers(tiny.WIDTH, size=32)
CONFIG = tiny.DENSE | {"tie_word_embeddings": False}
TOLERANCE = 0.1  # The server computes in bfloat16, and the trainer in float32.


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("lora")


@pytest.fixture(scope="module")
def base(root):
    weights = tiny.weights_of(CONFIG)
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"]  # As the trainer has it.
    jr.checkpoint.save_hf(root / "model", weights, config=CONFIG, tied={})
    return weights


@pytest.fixture(scope="module", params=["auto", "direct"])
def reload_mode(request):
    return request.param


@pytest.fixture(scope="module")
def server(root, base, reload_mode):
    options = [
        *(*tiny.OPTIONS, *LAYOUT.options, "--enable-lora", "--max-loras=2"),
        "--middleware=jaxrefit.integrations.vllm.middleware.NewestAdapter",
    ]
    environment = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_RELOAD_MODE": reload_mode}
    with Server(root / "model", root / "vllm.log", *options, environment=environment) as server:
        yield server


def projections(base):
    """The base's linear layers as an NNX model, whose paths are their names in the checkpoint."""
    model = nnx.Dict()
    for name, weight in base.items():
        if name.endswith("_proj.weight"):
            *parents, last, _ = name.split(".")
            node = model
            for key in parents:
                if key not in node:
                    node[key] = nnx.Dict()
                node = node[key]
            node[last] = nnx.Linear(*weight.T.shape, use_bias=False, rngs=nnx.Rngs(0))
            node[last].kernel[...] = jnp.asarray(weight.T, jnp.float32)
    return model


@pytest.fixture(scope="module")
def log_probabilities(root, base):
    """Trains adapters and publishes each step. It returns the trainer's log-probabilities."""
    model = jr.apply_lora_to_layers(projections(base), lora_rank=4, lora_alpha=12)
    graph, adapters, frozen = nnx.split(model, nnx.LoRAParam, ...)

    def forward(adapters):
        weights = dict(base)
        for path, layer in nnx.iter_graph(nnx.merge(graph, adapters, frozen)):
            if isinstance(layer, nnx.Linear):  # Its image of the identity has its adapter in it.
                weights[".".join([*path, "weight"])] = layer(jnp.eye(tiny.WIDTH)).T
        return trainer.log_probabilities(trainer.stack_layers(weights, CONFIG), TOKENS, CONFIG)

    optimizer = optax.adam(1e-3)

    @jax.jit
    def step(adapters, state):
        gradient = jax.grad(lambda x: -forward(x).mean())(adapters)
        updates, state = optimizer.update(gradient, state)
        adapters = optax.apply_updates(adapters, updates)
        return adapters, state, forward(adapters)

    state = optimizer.init(adapters)
    results = []
    with jr.Publisher(root / "store", export=jr.export.adapters()) as publisher:
        for _ in range(4):
            adapters, state, result = step(adapters, state)
            publisher.publish(nnx.merge(graph, adapters, frozen))
            results.append(np.asarray(result))
    return results


def swap(root, server, version, store="store", status=0):
    options = ["--adapter=policy", "--adapter-dir", root / "adapters", "--version", version]
    return follow(root / store, server, *options, status=status)


def score(server, model):
    answer = tiny.generate(server, 1, model=model, prompt=TOKENS.tolist(), prompt_logprobs=0)
    rows = answer["choices"][0]["prompt_logprobs"][1:]
    scores = [row[str(token)]["logprob"] for row, token in zip(rows, TOKENS[1:], strict=True)]
    return answer["model"], np.array(scores)


def test_a_swapped_adapter_gives_the_trainers_log_probabilities(root, server, log_probabilities):
    _, previous = score(server, "model")
    for version in (0, 1, 2, 1, 3):
        assert "paused for 0.000 s" in swap(root, server, version)
        name, found = score(server, "policy")
        error = np.abs(found - log_probabilities[version]).max()
        error_of_previous = np.abs(previous - log_probabilities[version]).max()
        print(f"version {version}: off by {error:.3f}, and the previous by {error_of_previous:.3f}")
        assert name == f"policy@{version}"
        assert error < TOLERANCE < error_of_previous
        previous = found
    assert "already serves version 3" in swap(root, server, 3)
    listed = {model["id"] for model in server.call("/v1/models")["data"]}
    assert listed == {"model", "policy@1", "policy@3"}


def test_requests_go_on_during_swaps_and_each_has_one_version(root, server, log_probabilities):
    swap(root, server, 0)
    stop = threading.Event()

    def keep_asking():
        answers = []
        while not stop.wait(0.1):
            answers.append(score(server, "policy"))
        return answers

    with futures.ThreadPoolExecutor(1) as pool:
        asking = pool.submit(keep_asking)
        try:
            for version in (1, 2, 3):
                swap(root, server, version)
        finally:
            stop.set()
    assert len({name for name, _ in asking.result()}) > 1
    for name, found in asking.result():
        assert np.abs(found - log_probabilities[int(name[-1])]).max() < TOLERANCE


def test_an_adapter_that_vllm_would_drop_is_refused(root, server, tmp_path):
    model = nnx.Dict(decoder=nnx.Dict(q_proj=nnx.Linear(tiny.WIDTH, tiny.WIDTH, rngs=nnx.Rngs(0))))
    with jr.Publisher(tmp_path / "other", export=jr.export.adapters()) as publisher:
        publisher.publish(jr.apply_lora_to_layers(model, lora_rank=4))
    assert "such as decoder.q_proj.weight" in swap(root, server, 0, tmp_path / "other", status=1)


def test_the_base_is_updated_from_one_copy_on_the_host(tmp_path, server, base, reload_mode):
    assert server.wrong_parameters(base, LAYOUT) == []
    run = tiny.Run(tmp_path / "store", base)
    for _ in range(2):
        version = run.publish()
        follow(run.url, server)
        assert server.wrong_parameters(run.versions[version], LAYOUT) == []
    size = sum(x.nbytes for x in base.values())
    assert sum(rank["host_bytes"] for rank in server.status()) == size
    if reload_mode == "direct":
        assert sum(rank["written_bytes"] for rank in server.status()) < size / 30
    server.call("/weight_checker", {"action": "reset"})
    follow(run.url, server, "--version", 0)
    assert server.wrong_parameters(base, LAYOUT) == []
