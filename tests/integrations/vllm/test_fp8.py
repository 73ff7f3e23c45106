"""Servers that quantize to fp8 as they load, and those whose checkpoint is in fp8."""

import jax
import numpy as np

import jaxrefit as jr
from tests.integrations.vllm import tiny, trainer
from tests.integrations.vllm.layouts import Layout
from tests.integrations.vllm.serving import Server, follow


def test_online_fp8_holds_one_copy_and_what_a_fresh_start_would(tmp_path):
    # vLLM cannot checksum the scale of a matrix with only 128 columns on a rank.
    wider = {"hidden_size": 512, "intermediate_size": 512, "head_dim": 128}
    start = tiny.save(tmp_path / "model", tiny.DENSE | wider)
    run = tiny.Run(tmp_path / "store", start)
    run.publish()
    options = [*tiny.OPTIONS, *Layout(tensor=2).options, "--quantization=fp8"]
    with Server(tmp_path / "model", tmp_path / "log", *options) as server:
        fresh = server.checksums()
        follow(run.url, server)
        assert sum(x["host_bytes"] for x in server.status()) == sum(
            x.nbytes for x in start.values()
        )
        moved = server.checksums()
        assert all(moved[name] != fresh[name] for name in fresh if name.endswith("_proj.weight"))
        server.call("/weight_checker", {"action": "reset"})
        follow(run.url, server)
        assert server.checksums() == moved
        follow(run.url, server, "--version", 0)
        assert server.checksums() == fresh


def test_a_block_wise_checkpoint_follows_a_float_trainer_by_its_changed_codes(tmp_path):
    layout = Layout(tensor=2)
    steps = list(trainer.train_for_fp8(tmp_path / "model", tiny.DENSE, 3, learning_rate=1e-5))
    export = jr.export.quantize_like(tmp_path / "model")
    with (
        Server(tmp_path / "model", tmp_path / "log", *tiny.OPTIONS, *layout.options) as server,
        jr.Publisher(tmp_path / "store", export=export) as publisher,
    ):
        served = jr.checkpoint.load_hf(tmp_path / "model")
        for version, floats in enumerate(steps):
            report = publisher.publish(floats)
            follow(tmp_path / "store", server)
            before = served
            served = flattened(export(floats))
            assert server.wrong_parameters(served, layout) == []
            if version:
                wrong_before = server.wrong_parameters(before, layout)
                assert any(name.endswith("_proj.weight") for _, _, name in wrong_before)
                written = sum(rank["written_bytes"] for rank in server.status())
                # So much of the bf16 embedding may change that it is copied whole.
                embedding = served["model.embed_tokens.weight"].nbytes
                assert 0 < written < embedding + (report.dense_bytes - embedding) / 20
        assert tiny.generate(server)["usage"]["completion_tokens"] == 4


def test_scales_that_a_ue8m0_server_would_round_are_refused_before_the_pause(tmp_path):
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "scale_fmt": "ue8m0"}
    config = tiny.DENSE | {"quantization_config": scheme | {"weight_block_size": [128, 128]}}
    unrounded = flattened(jr.export.fp8_blocks()(tiny.weights_of(config)))
    rounded = dict(unrounded)
    for name in filter(lambda name: name.endswith("_scale_inv"), unrounded):
        rounded[name] = np.exp2(np.ceil(np.log2(unrounded[name])))
    jr.checkpoint.save_hf(tmp_path / "model", rounded, config=config)
    with (
        Server(tmp_path / "model", tmp_path / "log", *tiny.OPTIONS) as server,
        jr.Publisher(tmp_path / "store") as publisher,
    ):
        at_start = server.checksums()
        publisher.publish(unrounded)
        assert "expected powers of two" in follow(tmp_path / "store", server, status=1)
        assert server.checksums() == at_start
        publisher.publish(rounded)
        assert "serves version 1" in follow(tmp_path / "store", server)


def flattened(tree):
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(x, simple=True, separator="."): np.asarray(y) for x, y in leaves}
