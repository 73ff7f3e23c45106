"""An option of the wrong kind is a RefitError, and never another library's error."""

import dataclasses
import functools
import inspect
import re

import jax
import numpy as np
import pytest
from flax import nnx

import jaxrefit as jr
from jaxrefit import checkpoint, export, routing
from jaxrefit import multimodal as mm
from jaxrefit.core.errors import check_count, check_flag
from jaxrefit.integrations.tunix import rollout_engine
from tests.checkpoint.states import files_of
from tools import public

ODD = {"array": np.ones((2, 2)), "huge": 10**400, "negative": -(10**400), "object": object()}
PASSED_ON = ("verbose", "storage_options")  # To the progress bar, and to the store.
WEIGHTS = {"w": np.ones((4, 4), np.float32)}
MODEL = nnx.eval_shape(lambda: nnx.Sequential(nnx.Linear(8, 8, rngs=nnx.Rngs(0))))
ROUTES = np.tile([3, 2], (1, 4, 1, 1))
IMAGE = np.zeros((32, 32, 3), np.uint8)
GRID = mm.ImageProcessingConfig(16, dynamic_resolution=True)
BATCH = mm.pack_batch([[1, 2]])


def adapted():
    kernel = {"kernel_init": lambda *_: WEIGHTS["w"], "use_bias": False}
    layer = nnx.Linear(4, 4, rngs=nnx.Rngs(0), **kernel)
    return jr.apply_lora_to_layers(nnx.Dict(a=layer), lora_rank=1)


def with_config(use, **base):
    """A function whose options are the fields of an image config."""

    def call(**fields):
        return use(dataclasses.replace(GRID, **base | fields))

    call.__signature__ = inspect.signature(mm.ImageProcessingConfig)
    return call


# A function, its positional arguments, and keywords with which it succeeds.
CALLS = {
    "lora": (jr.apply_lora_to_layers, [MODEL], {"lora_rank": 2}),
    "quantize": (jr.quantize_linear_layers, [MODEL], {}),
    "sparsify": (jr.sparsify_layers, [MODEL], {"sparsity": 0.9}),
    "n_m": (jr.sparsify_layers, [MODEL], {"n_m": (1, 4)}),
    "products": (jr.apply_quantized_dot_general, [MODEL], {"bits": 8}),
    "dot": (jr.get_dot_general_by_bits, [], {"bits": 8}),
    "fp8": (jr.apply_fp8_dot_general, [MODEL], {}),
    "remat": (jr.remat_layers, [MODEL], {}),
    "auto_remat": (jr.auto_remat, [nnx.Linear], {}),
    "policy": (jr.get_gradient_checkpoint_policy, [], {"name": "none"}),
    "dtype": (jr.canonicalize_dtype, [1.0], {}),
    "axes": (jr.PartitionAxis, [], {}),
    "marker": (checkpoint.ShardedTensor, [WEIGHTS["w"]], {}),
    "stack": (checkpoint.ShardedTensor, [WEIGHTS["w"]], {"stack": (0, 2)}),
    "preprocess": (checkpoint.save_preprocess, [WEIGHTS], {}),
    "moments": (checkpoint.mark_like, [WEIGHTS, WEIGHTS], {}),
    "export": (export.quantize, [], {}),
    "top_k": (lambda k, layer_index=None: routing.TopK(k, layer_index=layer_index), [], {"k": 2}),
    "route_dtype": (routing.route_dtype, [], {}),
    "validate": (routing.validate_routes, [ROUTES], {}),
    "finish": (routing.finish_routes, [ROUTES], {"mask": np.ones((1, 4), bool)}),
    "pad": (routing.pad_routes, [ROUTES], {"lengths": [4]}),
    "join": (routing.join_turns, [ROUTES[0], ROUTES[0]], {}),
    "pack": (routing.pack_routes, [ROUTES], {"lengths": [4]}),
    "shard": (routing.cp_shard, [ROUTES], {"cp_rank": 0, "cp_size": 2}),
    "compare": (routing.compare_routes, [ROUTES, ROUTES], {}),
    "grid": (mm.patch_grid, [], {"height": 32, "width": 32, "config": GRID}),
    "grid fields": (with_config(lambda config: mm.patch_grid(32, 32, config)), [], {}),
    "image fields": (with_config(lambda config: mm.prepare_images(IMAGE, config)), [], {}),
    "request fields": (
        with_config(lambda c: mm.prepare_images(IMAGE, c), dynamic_resolution_model_length=99),
        [],
        {},
    ),
    "video fields": (with_config(mm.VideoProcessingConfig), [], {}),
    "video": (mm.VideoProcessingConfig, [GRID], {}),
    "images": (mm.prepare_images, [IMAGE, GRID], {}),
    "processor": (
        mm.build_image_preprocessing_config,
        [{"image_processor_type": "Qwen2VLImageProcessor"}],
        {},
    ),
    "batch": (mm.pack_batch, [[[1, 2], [3]]], {}),
    "concat": (mm.concat_batches, [[BATCH, mm.pack_batch([[1]])]], {}),
    "as_tensor": (mm.PackedTensor([np.ones((1, 2)), np.ones((1, 3))]).as_tensor, [], {"pad": True}),
    "placeholders": (mm.check_placeholders, [BATCH], {"image_token_id": 9, "config": GRID}),
}


def raw_errors(function, args, kwargs):
    """Each option in turn takes each odd value. It may be harmless, or else must be refused."""
    function(*args, **kwargs)
    signature = inspect.signature(function)
    taken = signature.bind_partial(*args).arguments
    for name in (name for name in signature.parameters if name not in {*taken, *PASSED_ON}):
        for kind, value in ODD.items():
            try:
                function(*args, **kwargs | {name: value})
            except jr.RefitError:
                pass
            except Exception as error:
                yield f"{name}={kind}: {error!r:.100}"


@pytest.mark.parametrize("name", CALLS)
def test_an_odd_option_never_raises_another_librarys_error(name):
    assert list(raw_errors(*CALLS[name])) == []


def test_nor_does_one_of_a_function_that_takes_a_directory(tmp_path):
    model = adapted()
    jr.Publisher(tmp_path / "store").publish(WEIGHTS)
    calls = [
        (checkpoint.save_hf, [tmp_path / "hf", WEIGHTS], {"overwrite": True}),
        (checkpoint.load_hf, [tmp_path / "hf", WEIGHTS], {}),
        (jr.save_checkpoint, [tmp_path / "plain", {"step": 1}], {"overwrite": True}),
        (jr.load_checkpoint, [tmp_path / "plain", None], {}),
        (jr.Checkpointer, [tmp_path / "steps"], {}),
        (jr.save_peft_adapter, [tmp_path / "peft", model], {"overwrite": True}),
        (jr.load_peft_adapter, [tmp_path / "peft", jr.fold_lora(model)], {}),
        (routing.check_trace, [tmp_path], {}),
        (export.Feed, [tmp_path / "feed", tmp_path / "hf"], {"format": "vllm"}),
        (export.save_version, [tmp_path / "store", tmp_path / "out"], {"overwrite": True}),
    ]
    assert [(call[0].__name__, error) for call in calls for error in raw_errors(*call)] == []


def public_flags():
    """Every public parameter that takes a bool, as (the call's first public name, its own name)."""
    found, seen = [], set()

    def visit(name):
        if name.source.path in seen:
            return
        seen.add(name.source.path)
        for text in public.parameters_of(name, annotated=True) or ():
            outside_brackets = re.sub(r"\[.*\]", "", text)
            if re.search(r"[:|] bool\b|= ?(True|False)$", outside_brackets):
                found.append((name.path.removeprefix("jaxrefit."), re.match(r"\w+", text)[0]))
        for member in public.members_of(name) if name.source.is_class else ():
            visit(member)

    for namespace in public.namespaces():
        for name in public.names_in(namespace):
            visit(name)
    return found


def entered(manager):
    with manager:
        pass


@pytest.fixture(scope="module")
def flag_calls(tmp_path_factory):
    """For each public call that has a flag, a valid use of it that takes more keywords."""
    folder, given = tmp_path_factory.mktemp("flags"), functools.partial
    lora = adapted()
    jr.Publisher(folder / "store").publish(WEIGHTS)
    jr.save_checkpoint(folder / "steps" / "1", {"step": 1})
    checkpoint.save_hf(folder / "hf", WEIGHTS)
    jr.save_peft_adapter(folder / "peft", lora)
    packed = mm.PackedTensor([np.ones((1, 2))])
    return {
        "Checkpointer.load": jr.Checkpointer(folder / "steps").load,
        "Checkpointer.save": given(jr.Checkpointer(folder / "new steps").save, 1, {"step": 1}),
        "Subscriber.pull": given(jr.Subscriber(folder / "store").pull, WEIGHTS),
        "apply_delta": given(jr.apply_delta, WEIGHTS, jr.encode_delta(WEIGHTS, WEIGHTS)),
        "copy_weights": given(jr.copy_weights, WEIGHTS, WEIGHTS),
        "apply_fp8_dot_general": given(jr.apply_fp8_dot_general, MODEL),
        "apply_lora_to_layers": given(jr.apply_lora_to_layers, MODEL, lora_rank=2),
        "apply_quantized_dot_general": given(jr.apply_quantized_dot_general, MODEL, bits=8),
        "apply_sparsity_to_params": given(jr.apply_sparsity_to_params, WEIGHTS, sparsity=0.9),
        "auto_remat": given(jr.auto_remat, nnx.Linear),
        "canonicalize_dtype": given(jr.canonicalize_dtype, 1.0),
        "compare_remat_policies": given(
            jr.compare_remat_policies, lambda model: 0.0, MODEL, policies=["none"]
        ),
        "densify_layers": given(jr.densify_layers, jr.sparsify_layers(MODEL, n_m=(1, 4))),
        "dequantize_linear_layers": given(
            jr.dequantize_linear_layers, jr.quantize_linear_layers(MODEL)
        ),
        "estimate_memory": given(jr.estimate_memory, WEIGHTS),
        "fake_quantize_layers": given(jr.fake_quantize_layers, MODEL, method="int8"),
        "fold_lora": given(jr.fold_lora, lora),
        "load_checkpoint": given(jr.load_checkpoint, folder / "steps" / "1"),
        "load_peft_adapter": given(jr.load_peft_adapter, folder / "peft", jr.fold_lora(lora)),
        "merge_lora_params": given(jr.merge_lora_params, lora, jr.split_lora_params(lora)),
        "quantize_linear_layers": given(jr.quantize_linear_layers, MODEL),
        "register_layer": given(jr.register_layer, type("Own", (nnx.Module,), {}), axes="io"),
        "remat_layers": given(jr.remat_layers, MODEL),
        "save_checkpoint": given(jr.save_checkpoint, folder / "new", {"step": 1}),
        "save_peft_adapter": given(jr.save_peft_adapter, folder / "new peft", lora),
        "sparsify_layers": given(jr.sparsify_layers, MODEL, n_m=(1, 4)),
        "checkpoint.HFTensor": given(checkpoint.HFTensor, "w"),
        "checkpoint.ShardedTensor": given(checkpoint.ShardedTensor, WEIGHTS["w"]),
        "checkpoint.list_hf": given(checkpoint.list_hf, folder / "hf"),
        "checkpoint.load_hf": given(checkpoint.load_hf, folder / "hf", WEIGHTS),
        "checkpoint.save_hf": given(checkpoint.save_hf, folder / "new hf", WEIGHTS),
        "checkpoint.save_preprocess": given(checkpoint.save_preprocess, WEIGHTS),
        "export.save_version": given(export.save_version, folder / "store", folder / "version"),
        "integrations.tunix.rollout_engine": rollout_engine,
        "multimodal.ImageProcessingConfig": with_config(given(mm.prepare_images, IMAGE)),
        "multimodal.PackedTensor.as_tensor": packed.as_tensor,
        "multimodal.PackedTensor.flattened_concat": given(packed.flattened_concat, [packed]),
        "multimodal.VideoProcessingConfig": given(mm.VideoProcessingConfig, GRID),
        "multimodal.build_image_preprocessing_config": given(
            mm.build_image_preprocessing_config, {"image_processor_type": "Qwen2VLImageProcessor"}
        ),
        "multimodal.prepare_images": given(mm.prepare_images, IMAGE, GRID),
        "multimodal.prepare_videos": given(
            mm.prepare_videos, [[IMAGE]], mm.VideoProcessingConfig(GRID)
        ),
        "routing.check_trace": given(routing.check_trace, folder),
        "routing.maybe_r3_trace_stage": lambda **options: entered(
            routing.maybe_r3_trace_stage("train", **options)
        ),
        "routing.trace_replay": given(routing.trace_replay, routes=ROUTES),
    }


@pytest.mark.parametrize(("call", "flag"), public_flags())
def test_every_public_flag_refuses_what_is_not_true_or_false(flag_calls, call, flag):
    assert call in flag_calls, f"{call} has the flag {flag}, so add a use of it to flag_calls."
    texts = [] if flag == "tied_head" else ["false"]  # There, any text is the name of a layer.
    for value in (*texts, 2, 0.5, np.ones((2, 2)), object()):
        with pytest.raises(jr.RefitError, match=flag):
            flag_calls[call](**{flag: value})


def test_flags_are_found_on_functions_methods_and_constructors():
    assert set(public_flags()) >= {
        ("Subscriber.pull", "donate"),
        ("checkpoint.HFTensor", "transpose"),
        ("routing.maybe_r3_trace_stage", "enabled"),
    }


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mm.patch_grid(10**400, 9, GRID), "height: expected at most 9223372036854775807"),
        (lambda: jr.remat_layers(MODEL, policy=np.ones(2)), "policy: expected one of"),
        (lambda: jr.apply_quantized_dot_general(MODEL, bits=8, mode=np.ones(2)), "mode: expected"),
        (lambda: jr.fold_lora(MODEL, copy="no"), "copy: expected true or false, found 'no'"),
        (lambda: checkpoint.ShardedTensor(IMAGE, allow_shape_mismatch="no"), "true or false"),
        (lambda: routing.check_trace(".", allow_dummy_routes="no"), "allow_dummy_routes: exp"),
        (lambda: routing.TopK(2, layer_index=[]), "layer_index: expected a place"),
        (lambda: check_count("n", -(10**5000), 0), "found a negative integer of 16610 bits"),
    ],
)
def test_the_error_names_the_option(call, message):
    with pytest.raises(jr.RefitError, match=message):
        call()


def test_a_budget_too_large_for_a_float_is_no_limit():
    config = dataclasses.replace(GRID, dynamic_resolution_max_patches=10**400)
    assert mm.patch_grid(480, 640, config) == (30, 40)


def test_a_flag_takes_what_means_true_or_false_without_doubt():
    values = [True, 1, np.True_, np.array(True), False, 0, None, np.int8(0)]
    assert [check_flag("flag", value) for value in values] == [True] * 4 + [False] * 4


def test_the_word_false_overwrites_nothing(tmp_path):
    jr.Publisher(tmp_path / "store").publish(WEIGHTS)
    saves = [
        lambda **options: jr.save_checkpoint(tmp_path / "plain", {"step": 1}, **options),
        lambda **options: checkpoint.save_hf(tmp_path / "hf", WEIGHTS, **options),
        lambda **options: jr.save_peft_adapter(tmp_path / "peft", adapted(), **options),
        lambda **options: export.save_version(tmp_path / "store", tmp_path / "out", **options),
    ]
    for save in saves:
        save()
    before = files_of(tmp_path)
    for save in [*saves, lambda **options: jr.Checkpointer(tmp_path).save(1, {}, **options)]:
        with pytest.raises(jr.RefitError, match="overwrite: expected true or false, found 'false'"):
            save(overwrite="false")
    assert files_of(tmp_path) == before


def test_a_deleted_array_is_named_by_routing_as_by_multimodal():
    (array := jax.device_put(np.ones(2, np.int32))).delete()
    with pytest.raises(jr.RefitError, match=r"routes: expected an array .* deleted"):
        routing.validate_routes(array)
    with pytest.raises(jr.RefitError, match=r"prompt: expected an array .* deleted"):
        mm.expand_placeholders(array, [], image_token_id=1)


def test_a_tilde_is_the_home_directory_wherever_a_path_is_read(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for name in ("a.ppm", "~1.ppm"):
        (tmp_path / name).write_bytes(b"P6 32 32 255\n" + IMAGE.tobytes())
    (tmp_path / "preprocessor_config.json").write_text(
        '{"image_processor_type": "ViTImageProcessor"}'
    )
    (tmp_path / "config.json").write_text('{"patch_size": 16}')
    config = mm.build_image_preprocessing_config("~")
    assert mm.prepare_images(["~/a.ppm", "~1.ppm"], config).num_tokens == (196, 196)
    video = mm.VideoProcessingConfig(GRID, num_frames=1, frame_manifest_magic=b"#")
    frames = mm.prepare_videos(b'#{"frame_paths": ["a.ppm"]}', video, frame_root="~")
    assert frames.num_frames.tolist() == [1]
    assert "holds no records" in routing.check_trace("~").failures[0].message
