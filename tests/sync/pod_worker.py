"""One process of the trainer or the server in test_processes.py. It checks its own side."""

import contextlib
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from obstore.store import MemoryStore

import jaxrefit as jr
from benchmarks.pod import serve
from jaxrefit.arrays.shares import join
from jaxrefit.core.errors import PeerError, StoreError
from jaxrefit.core.group import Group
from jaxrefit.delta.shards import ArrayShards
from jaxrefit.store.backends import Store
from tests.platforms import on_platform, wrap_writes
from tests.support import (
    abstract,
    always_ranked,
    assert_same_bits,
    count_changed,
    noise,
    step,
    trained,
)
from tests.sync.stores import failing, requests

P = PartitionSpec


def states():
    first = {
        "w": [noise((96, 96), seed=n) for n in range(2)],
        "norms": [noise((600,), seed=n) for n in range(2)],
        "count": np.array(7, np.int64),
    }
    run = [first, step(first, 0.05)]
    for rows in (slice(0, 40), slice(20, 96)):  # Dense in one process only, and then overall.
        run.append(step(run[-1], 0.01, seed=len(run)))
        run[-1]["w"][0][rows] = step(run[-1]["w"][0][rows], 1)
    while len(run) < 7:
        run.append(step(run[-1], 0.01, seed=len(run)))
    return run


def trained_states():
    """Large enough that every leaf goes as ``compact`` tiles, and there and back again."""
    old, new = zip(*(trained((384, 240), rate=2e-5, seed=n) for n in range(5)), strict=True)
    return [old, new, old]


def each_its_own_way(state, mesh, specs):
    return [
        jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), x.copy().__getitem__)
        for x, spec in zip(state, specs, strict=True)
    ]


def placed(state, mesh, spec, *, abstract=False):
    """The norms are replicated, and the count is NumPy in every process."""

    def place(x, spec):
        sharding = NamedSharding(mesh, spec)
        if abstract:
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
        return jax.make_array_from_callback(x.shape, sharding, lambda index: x[index].copy())

    return {
        "w": [place(x, spec) for x in state["w"]],
        "norms": [place(x, P()) for x in state["norms"]],
        "count": state["count"].copy(),
    }


STEP = {"step": 0}  # For the calls whose step does not matter.


def only_in(rank, context):
    return context if jax.process_index() == rank else contextlib.nullcontext()


def trainer(url, options):
    run, rank = states(), jax.process_index()
    options |= {"retry_config": {"max_retries": 2}}  # Ten would take 40 seconds for each failure.
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y"), axis_types=(AxisType.Explicit,) * 2)
    weights = [placed(state, mesh, P(("y", "x"))) for state in run]
    pub = jr.Publisher(url, anchor_every=4, keep=2, storage_options=options)
    notes = {"step": 1, "rank": rank}  # Only the step must be the same.
    with requests() as seen:
        reports = [pub.publish(weights[0], metadata=STEP), pub.publish(weights[1], metadata=notes)]
    sizes = Store(url, options).sizes("parts")
    uploads = [sizes[key] for method, key in seen if method == "create" and key in sizes]

    for culprit in (0, 1):
        with only_in(culprit, failing("parts")), pytest.raises(StoreError, match="timed out"):
            pub.publish(weights[6], metadata=STEP)
    with pytest.raises(jr.RefitError, match="metadata"):
        pub.publish(weights[6], metadata={1: 2} if rank else STEP)
    for metadata, process in [(None, 0), (None if rank else STEP, 1)]:
        with pytest.raises(jr.InputError, match=f"found none in process {process}"):
            pub.publish(weights[6], metadata=metadata)
    with pytest.raises(jr.InputError, match="found 2 in process 0 and 3 in process 1"):
        pub.publish(weights[2 + rank], metadata={"step": 2 + rank})
    with pytest.raises(PeerError, match="Make the same calls"):
        pub.anchor() if rank else pub.publish(weights[6], metadata=STEP)
    with only_in(1, failing("parts")), pytest.raises(StoreError, match="timed out"):
        pub.publish_async(weights[6], metadata=STEP).result()

    with jax.set_mesh(mesh):
        reports += [pub.publish_async(x, metadata=STEP).result() for x in weights[2:4]]
    reports += [pub.publish(x, metadata=STEP) for x in weights[4:]]
    for n, report in enumerate(reports[1:], 1):
        expected = (n, "delta", count_changed(run[n - 1], run[n]), n == 4)
        assert (report.version, report.kind, report.changed, report.anchor_bytes > 0) == expected
    with pytest.raises(jr.RefitError, match="spans others"):
        jr.encode_delta(weights[0], weights[1])

    with pytest.raises(jr.RefitError, match="Give every process the same bucket"):
        jr.Publisher(MemoryStore()).publish(weights[0], metadata=STEP)
    group = pub._group  # The coordinator holds the last call's messages alone.
    calls = {key.split("/")[3] for key, _ in group._client.key_value_dir_get(group._root)}
    assert calls == {str(group._call)}

    exports(f"{url}-export", options, mesh)
    a_late_process(f"{url}-late", options, weights)
    pub = jr.Publisher(f"{url}-compact", codec="compact", storage_options=options)
    for state in trained_states():
        pub.publish(each_its_own_way(state, mesh, [P("x")] * 3 + [P("y", "x"), P()]), metadata=STEP)
    return {"uploads": uploads, "digest": jr.digest(weights[-1]), "wire": reports[1].wire_bytes}


def exports(url, options, mesh):
    """An export with a collective, a host baseline, and shards that move between processes."""
    mesh = Mesh(mesh.devices, mesh.axis_names)
    w = np.arange(64, dtype=np.float32).reshape(8, 8)
    pub = jr.Publisher(
        url,
        export=lambda w: w + w.sum(axis=0),
        dtype=jnp.bfloat16,
        baseline="host",
        storage_options=options,
    )
    for spec, kind in [(P("x"), "anchor"), (P("x"), "delta"), (P(None, "x"), "anchor")]:
        w[5, 2] += 64
        array = jax.make_array_from_callback(
            w.shape, NamedSharding(mesh, spec), w.copy().__getitem__
        )
        assert pub.publish(array, metadata=STEP).kind == kind
        expected = (w + w.sum(axis=0)).astype(jnp.bfloat16)
        alone = jr.Subscriber(url, storage_options=options)
        assert_same_bits(alone.pull(np.zeros_like(expected)), expected)


def a_late_process(url, options, weights):
    pub = jr.Publisher(url, storage_options=options, peer_timeout=120)
    pub.publish(weights[0], metadata=STEP)
    group, done = pub._group, Store(url, options)
    group._timeout = 0.1
    while jax.process_index() == 1 and done.read("gave-up") is None:
        time.sleep(0.2)
    with pytest.raises(PeerError, match="Process 1 did not reach"):
        pub.publish(weights[1], metadata=STEP)
    done.create("gave-up", [b"x"])
    group._timeout = 120
    assert pub.publish(weights[1], metadata=STEP).version == 1

    pub.anchor()
    group._timeout = 0.1  # The first process is late for the only step of a second one.
    while jax.process_index() == 0 and done.read("gave-up-too") is None:
        time.sleep(0.2)
    with pytest.raises(PeerError, match="Process 0 did not reach"):
        pub.anchor()
    done.create("gave-up-too", [b"x"])


def server(url, options):
    run, rank = states(), jax.process_index()
    # Process 1 has the end of one row of this mesh and the start of the next.
    mesh, spec = Mesh(np.reshape(jax.devices(), (2, 3)), ("x", "y")), P(None, "y")
    sub = jr.Subscriber(url, verify_every=2, storage_options=options)
    held = placed(run[0], mesh, spec, abstract=True)
    shardings = [x.sharding for x in held["w"] + held["norms"]]
    for version in range(4):
        if version:
            assert sub.wait(timeout=60) == 6
            sub.prefetch(version=version)
        given, held = held, sub.pull(held, version=version, donate=True)
        assert_same_bits(held, run[version])
        assert [x.sharding for x in held["w"] + held["norms"]] == shardings
        assert not version or all(x.is_deleted() for x in given["w"])
        assert sub.metadata == ({"step": 1, "rank": 0} if version == 1 else STEP)

    with only_in(2, failing("parts", method="read_range")), pytest.raises(StoreError):
        sub.pull(held, donate=True)
    with pytest.raises(jr.RefitError, match="version: expected the same in every process"):
        sub.pull(held, version=4 + rank, donate=True)
    assert_same_bits(held, run[3])
    assert sub.version == 3

    with only_in(1, failing("parts/000000000002", method="read_range")):  # All go round it.
        assert_same_bits(sub.pull(placed(run[1], mesh, spec)), run[6])

    for leaf in ("norms", "count"):  # One process's copy of a replicated leaf is wrong.
        wrong = {**run[5], leaf: step(run[5][leaf], 1)} if rank == 1 else run[5]
        assert_same_bits(sub.pull(placed(wrong, mesh, spec), donate=True), run[6])

    with pytest.MonkeyPatch.context() as patch, pytest.raises(jr.PartialWriteError) as caught:
        if rank == 1:  # Before it has donated anything itself.
            patch.setattr(ArrayShards, "add", lambda *args: 1 / 0)
        if rank == 2:
            wrap_writes(patch, lambda write, leaves: [write(), 1 / 0])
        sub.pull(held, version=4, donate=True)
    held = sub.pull(caught.value.weights, donate=True)
    assert_same_bits(held, run[6])
    assert sub.wait(timeout=0.05 * rank) is None
    held = sub.pull(held, version=4, donate=True)
    while (version := sub.ready()) is None:
        time.sleep(0.01 * rank)
    with requests() as seen:
        held = sub.pull(held, version=version, donate=True)
    assert (version, [key for _, key in seen if key.startswith("parts/")]) == (6, [])
    compact_deltas(f"{url}-compact", options, mesh)
    return {"version": sub.version, "digest": jr.digest(held)}


def compact_deltas(url, options, mesh):
    """Ranks count through boxes of which a process holds all, some rows, some columns or none."""
    run, sub = trained_states(), jr.Subscriber(url, storage_options=options)
    held = each_its_own_way(run[0], mesh, [P(("x", "y")), P(None, "y"), P(), P("x", "y"), P("y")])
    with requests() as seen:
        for version in (1, 2):
            held = sub.pull(held, version=version, donate=True)
            assert_same_bits(held, list(run[version]))
    assert not any(key.startswith("parts/000000000000") for _, key in seen)  # No way round.


def tiles_of_other_processes(url):
    """Each tile lies in one process's rows, but the other has cause to fetch it as well."""
    (old, *_), (new, *_), _ = trained_states()
    mesh, problems = Mesh(jax.devices(), ("x",)), {}
    for case, specs in [("prefetch", [P("x")]), ("tied", [P("x"), P(None, "x")])]:
        sub = jr.Subscriber(url)
        held = dict(zip("ab", each_its_own_way([old] * len(specs), mesh, specs), strict=False))
        if case == "prefetch":  # Before the first pull, it cannot know which tiles will be needed.
            sub.prefetch().result()
        try:
            assert_same_bits(sub.pull(held, donate=True), dict.fromkeys(held, new))
        except jr.RefitError as error:
            problems[case] = str(error)
    return problems


def both(folder):
    """Two of four processes are the trainer and two the server, with every kind of leaf."""
    is_trainer = jax.process_index() < 2
    always_ranked(pytest.MonkeyPatch())
    devices = jax.devices()[:6] if is_trainer else jax.devices()[6:]
    # In a mesh of 3 x 2, a process has two replicas of one shard and one of another.
    meshes = [
        Mesh(np.reshape(devices, shape), ("x", "y"), axis_types=(kind,) * 2)
        for shape, kind in [((3, 2), AxisType.Explicit), ((2, 3), AxisType.Auto)]
    ]
    specs = [P("x"), P(None, "y"), P("y", "x"), P(None, ("y", "x")), P()]
    kinds = ["bool", "int4", "float32", "complex64", "bfloat16"]
    first = {name: noise((12, 2, 6)[:: 1 + n % 2], name) for n, name in enumerate(kinds)}
    first = {name: np.tile(x, (1, 3, 1)) if x.ndim == 3 else x for name, x in first.items()}
    first |= {"scalar": noise((), "float32"), "empty": noise((0, 6))}
    run = [first, step(first, 0.1), step(first, 1)]

    def put(state, mesh, turn):
        def place(n, x):
            where = NamedSharding(mesh, specs[(n + turn) % 5] if x.ndim else P())
            return jax.make_array_from_callback(x.shape, where, lambda index: np.array(x[index]))

        return {name: place(n, state[name]) for n, name in enumerate(sorted(state))}

    for turn, baseline in enumerate(["device", "host", "mmap"]):
        url, mesh = f"{folder}/{turn}", meshes[(turn + is_trainer) % 2]
        if is_trainer:
            with jr.Publisher(url, baseline=baseline, codec=["compact", "fast"][turn % 2]) as pub:
                futures = [
                    pub.publish_async(put(state, mesh, turn), metadata=STEP)
                    for state in run + run[:1]
                ]
            changed = [future.result().changed for future in futures[1:]]
            assert changed == list(map(count_changed, run, run[1:] + run[:1]))
            continue
        sub, like = jr.Subscriber(url, verify_every=1), put(first, mesh, turn + 2)
        model = nnx.Dict({name: nnx.Param(abstract(x, x.sharding)) for name, x in like.items()})
        for version, state in enumerate(run + run[:1]):
            while (sub.wait() or 0) < version:
                pass
            sub.pull(model, version=version, donate=bool(turn))
            assert_same_bits({name: model[name].get_raw_value() for name in state}, state)
            assert jr.digest(model) == jr.digest(state)
    group = join(Group("test"), range(4))  # Or the trainer would exit too soon.
    group.begin()
    group.run_on_leader("end", None, len)


def run_job(job):
    platform, name, *arguments = job
    with on_platform(platform):
        return globals()[name](*arguments)


if __name__ == "__main__":
    jax.config.update("jax_disable_most_optimizations", True)
    serve(run_job)
