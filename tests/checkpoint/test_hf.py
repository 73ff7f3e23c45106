import json
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from jax.sharding import AxisType

import jaxrefit as jr
from jaxrefit.checkpoint import HFTensor, list_hf, load_hf, save_hf
from tests.support import BF16, Tied, abstract, assert_same_bits, noise, on_device, sharding

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def write(directory, tensors, **config):
    tensors = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    safetensors.numpy.save_file(tensors, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(config))


def read(directory):
    files = directory.glob("*.safetensors")
    return {k: v for file in files for k, v in safetensors.numpy.load_file(file).items()}


def layouts():
    """Leaves, the tensors that they stand for, and the names between them."""
    shapes = {"kernel": (8, 16), "experts": (4, 8, 6), "qk": (8, 12), "heads": (8, 2, 3)}
    shapes |= dict.fromkeys(["gate", "up"], (4, 8, 6)) | dict.fromkeys(["even", "odd"], (4, 8))
    leaves = {name: noise(shape, seed=n) for n, (name, shape) in enumerate(shapes.items())}
    tensors = {
        "linear": leaves["kernel"].T,
        **{f"expert.{e}": leaves["experts"][e].T for e in range(4)},
        "q": leaves["qk"][:, :7].T,
        "k": leaves["qk"][:, 7:].T,
        "o": leaves["heads"].reshape(8, 6).T,
        "gate_up": np.concatenate([leaves["gate"], leaves["up"]], 2).transpose(0, 2, 1),
        "woven": np.stack([leaves["even"], leaves["odd"]], -1).reshape(4, 16),
    }
    names = {
        "kernel": HFTensor("linear", transpose=True),
        "experts": [HFTensor(f"expert.{e}", transpose=True, leaf_index=e) for e in range(4)],
        "qk": [
            HFTensor("q", transpose=True, leaf_index=np.s_[:, :7]),
            HFTensor("k", transpose=(1, 0), leaf_index=np.s_[..., 7:]),
        ],
        "heads": HFTensor("o", reshape=(8, -1), transpose=True),
        "gate": HFTensor("gate_up", transpose=True, tensor_index=np.s_[:, :6]),
        "up": HFTensor("gate_up", transpose=True, tensor_index=np.s_[:, 6:]),
        "even": HFTensor("woven", tensor_index=np.s_[:, ::2]),
        "odd": HFTensor("woven", tensor_index=np.s_[:, 1::2]),
    }
    return leaves, tensors, names


@pytest.mark.parametrize(
    "placement",
    [None, sharding((4, 2), "x", "y"), sharding((2, 2), None, "y", axis_type=AxisType.Auto)],
)
def test_one_set_of_names_loads_and_saves_every_layout(placement, tmp_path):
    leaves, tensors, names = layouts()
    write(tmp_path, tensors)
    loaded = load_hf(tmp_path, abstract(leaves, placement), names=names)
    assert_same_bits(loaded, leaves)
    assert all(x.sharding == placement if placement else not x.committed for x in loaded.values())
    save_hf(tmp_path / "out", loaded, names=names.get, max_shard_bytes=500)
    assert_same_bits(read(tmp_path / "out"), tensors)
    assert_same_bits(load_hf(tmp_path / "out"), tensors)
    assert list_hf(tmp_path / "out") == abstract(tensors)


def test_a_stacked_tensor_splits_into_leaves(tmp_path):
    def names(path):
        return HFTensor("all", tensor_index=int(path), transpose=True)

    stacked = noise((3, 4, 2))
    write(tmp_path, {"all": stacked})
    experts = load_hf(tmp_path, [np.zeros((2, 4), BF16)] * 3, names=names)
    assert_same_bits(experts, [expert.T for expert in stacked])
    save_hf(tmp_path, experts, names=names, overwrite=True)
    assert_same_bits(read(tmp_path), {"all": stacked})
    with pytest.raises(jr.RefitError, match=r"expected shape \(2, 4, 2\), found \(3, 4, 2\)"):
        load_hf(tmp_path, experts[:2], names=names)
    assert_same_bits(load_hf(tmp_path, experts[:2], names=names, ignore="all"), experts[:2])


@pytest.mark.parametrize("stored", [[HEAD], [EMBEDDING], [HEAD, EMBEDDING]])
def test_either_tied_name_serves(stored, tmp_path):
    table = noise((4, 2))
    write(tmp_path, dict.fromkeys(stored, table), tie_word_embeddings=True)
    for wanted in ([EMBEDDING], [EMBEDDING, HEAD]):
        expected = dict.fromkeys(wanted, table)
        assert_same_bits(load_hf(tmp_path, abstract(expected)), expected)


def test_tied_tensors_must_agree(tmp_path):
    tensors = {HEAD: noise((4, 2)), EMBEDDING: noise((4, 2), seed=1)}
    write(tmp_path, tensors, tie_word_embeddings=True)
    with pytest.raises(jr.RefitError, match="the two differ"):
        load_hf(tmp_path, {EMBEDDING: tensors[HEAD]})
    with pytest.raises(jr.RefitError, match="the two differ"):
        save_hf(tmp_path / "out", tensors, tied={HEAD: EMBEDDING})
    config = {"tie_word_embeddings": True}
    save_hf(tmp_path / "out", dict.fromkeys(tensors, tensors[HEAD]), config=config)
    assert list(read(tmp_path / "out")) == [EMBEDDING]
    assert json.loads((tmp_path / "out/config.json").read_text()) == config


@pytest.mark.parametrize("first", ["embed", "head"])
def test_a_module_keeps_its_tie_and_is_not_changed(first, tmp_path):
    names = {"embed": HEAD, "head": HEAD} | {first: EMBEDDING}
    source, target = Tied(1), Tied(2)
    save_hf(tmp_path, source, names=names)
    assert read(tmp_path).keys() == {EMBEDDING, "layers.0.kernel", "layers.0.bias"}
    loaded = load_hf(tmp_path, target, names=names)
    assert loaded.head is loaded.embed
    assert jr.digest(loaded) == jr.digest(source) != jr.digest(target)


def test_an_abstract_module_loads_onto_the_current_mesh(tmp_path):
    def make():
        return nnx.Linear(8, 4, rngs=nnx.Rngs(0), kernel_metadata={"out_sharding": ("x", None)})

    placement = sharding((8,), "x", None)
    write(tmp_path, {"kernel": noise((8, 4), np.float32), "bias": noise((4,), np.float32)})
    with jax.set_mesh(placement.mesh):
        assert load_hf(tmp_path, nnx.eval_shape(make)).kernel.get_value().sharding == placement


def test_casts_are_explicit_and_never_overflow(tmp_path):
    weights = {"w": np.array([1.001, 1e6, np.inf], np.float32), "codes": np.arange(3, dtype="i1")}
    save_hf(tmp_path, on_device(weights), dtype=jnp.bfloat16)
    assert_same_bits(read(tmp_path), weights | {"w": weights["w"].astype(BF16)})
    with pytest.raises(jr.RefitError, match="found bfloat16; cast=True"):
        load_hf(tmp_path, weights)
    assert load_hf(tmp_path, weights, cast=True)["w"].tolist() == [1, 999424, np.inf]
    with pytest.raises(jr.RefitError, match="float16 can hold"):
        load_hf(tmp_path, weights | {"w": np.zeros(3, np.float16)}, cast=True)
    with pytest.raises(jr.RefitError, match="expected float32 for codes, found int8"):
        load_hf(tmp_path, weights | {"codes": weights["w"]}, cast=True)
    with pytest.raises(jr.RefitError, match="dtype: expected a float"):
        save_hf(tmp_path, weights, dtype="int8")


def test_dtype_spares_quantization_scales(tmp_path):
    scales = noise((2,), np.float32)
    save_hf(tmp_path, {"w": {"block8_scales": scales}, "b": scales}, dtype=BF16)
    assert_same_bits(read(tmp_path), {"w.block8_scales": scales, "b": scales.astype(BF16)})


def test_a_mismatch_lists_every_kind_of_problem(tmp_path):
    write(tmp_path, {"norm.weight": noise((2,)), "b": noise((2, 3)), "inv_freq": noise((1,))})
    with pytest.raises(jr.RefitError) as caught:
        load_hf(tmp_path, {"norm.scale": noise((2,)), "b": noise((3, 2))}, ignore=["freq$"])
    assert str(caught.value).splitlines()[1:] == [
        "  norm.scale: in the target, but not in the files",
        "  norm.weight: in the files, but not in the target",
        "  b: expected shape (3, 2), found (2, 3)",
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (3, "expected a name"),
        ([], "expected a name"),
        (None, "no value to keep"),
        (HFTensor("w", leaf_index=0), r"0 of them hold element \[1, 0\]"),
        (["w", "w"], "2 of them hold"),
        (HFTensor("w", leaf_index=5), "does not fit"),
        (HFTensor("w", leaf_index=np.s_[::-1]), "forward slices"),
        (HFTensor("w", reshape=(5,)), "does not fit"),
        (HFTensor("w", transpose=(0, 0)), "does not fit"),
        (HFTensor("w", tensor_index=np.s_[-2:]), "counted from the start"),
    ],
)
def test_bad_names_are_refused(source, message, tmp_path):
    write(tmp_path, {"w": noise((2, 3))})
    with pytest.raises(jr.RefitError, match=message):
        load_hf(tmp_path, abstract({"w": noise((2, 3))}), names={"w": source})


@pytest.mark.parametrize(
    ("shape", "index"), [((2, 4), ...), ((4, 2), ...), ((2,), 1), ((2, 4), np.s_[1:])]
)
def test_ignore_excuses_no_wrong_shape(shape, index, tmp_path):
    write(tmp_path, {"w": noise((4, 4))})
    names = {"w": HFTensor("w", tensor_index=index)}
    with pytest.raises(jr.RefitError, match=r"found \(4, 4\)"):
        load_hf(tmp_path, {"w": noise(shape)}, names=names, ignore=".*")


def test_a_misspelt_path_in_names_is_refused(tmp_path):
    write(tmp_path, weights := {"kernel": noise((4, 4))})
    for call, directory in ((load_hf, tmp_path), (save_hf, tmp_path / "out")):
        with pytest.raises(jr.RefitError, match="kernal: no such leaf"):
            call(directory, weights, names={"kernal": HFTensor("kernel", transpose=True)})


def test_two_leaves_cannot_be_saved_under_one_name(tmp_path):
    with pytest.raises(jr.RefitError, match=r"2 of them hold element \[0\]: a, b"):
        save_hf(tmp_path, {"a": noise((2,)), "b": noise((2,))}, names=lambda path: "w")
    assert not list(tmp_path.iterdir())


def test_a_save_holds_one_leaf_at_a_time(tmp_path):
    weights = on_device([noise((256, 256), seed=n) for n in range(32)], sharding((2,), "x"))
    tracemalloc.start()
    save_hf(tmp_path, weights)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * weights[0].nbytes


@pytest.mark.oracle
def test_transformers_reads_a_sharded_directory_with_a_tied_head(tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 8}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=True)
    theirs = transformers.LlamaForCausalLM(config)
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size=2000)
    expected = {name: tensor.numpy() for name, tensor in theirs.state_dict().items()}
    weights = load_hf(tmp_path / "theirs", abstract(expected, sharding((8,), "x")))
    assert_same_bits(weights, expected)
    save_hf(tmp_path / "ours", weights, config=config.to_dict(), max_shard_bytes=2000)
    again = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "ours")
    assert HEAD not in list_hf(tmp_path / "ours")
    assert_same_bits({name: x.numpy() for name, x in again.state_dict().items()}, expected)
