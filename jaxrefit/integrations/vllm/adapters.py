"""Swaps the LoRA adapter of a running ``vllm serve``, which never pauses for it.

Each version is written as a PEFT directory and loaded beside the last, as ``name@version``.
"""

import contextlib
import json
import re
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jaxrefit.core.errors import InputError, MismatchError, RefitError
from jaxrefit.files.access import reporting
from jaxrefit.hf import adapters
from jaxrefit.integrations.vllm.fleet import FleetMember
from jaxrefit.integrations.vllm.middleware import OLDEST_REQUEST_HEADER, VERSIONED_NAME
from jaxrefit.integrations.vllm.rollout import Holding, Rollout, Update
from jaxrefit.integrations.vllm.routes import Asleep, Refused, Routes
from jaxrefit.integrations.vllm.versions import Target
from jaxrefit.replica.host_subscriber import ManifestSubscriber
from jaxrefit.store.backends import Store
from jaxrefit.store.chain import Chain

_SETUP = (
    "For adapters, also start vLLM with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora and "
    "--middleware jaxrefit.integrations.vllm.middleware.NewestAdapter."
)
# A directory's name has its version, its manifest's checksum and its count of non-finite weights.
_DIRECTORY = re.compile(r"([0-9]+)-([0-9a-f]+)-([0-9]+)")
_UNLOADED = "unloaded"  # A file that is put in a directory once the server no longer lists it.


class AdapterServer:
    """One server's adapter. It is a ``Member`` of a rollout.

    Args:
        source: The store's ``url`` and ``storage_options``, and perhaps a ``relay`` and a ``name``.
        adapter: The name that requests give as their ``model``.
        directory: Where to write the adapter's files, which the server must be able to read.
        lora_alpha: For a store that does not record its adapters' scale.
    """

    may_be_paused = False

    def __init__(
        self,
        routes: Routes,
        source: Mapping[str, Any],
        adapter: str,
        directory: Path,
        lora_alpha: float | None,
    ) -> None:
        if not re.fullmatch(r"\w[\w./-]{0,99}", adapter):
            raise InputError(
                f"--adapter: expected up to 100 letters, digits and ._-/, found {adapter!r}."
            )
        self.routes = routes
        self._adapter = adapter
        self._lora_alpha = lora_alpha
        self._root = directory / quote(routes.name, safe="") / quote(adapter, safe="")
        url = source["url"]
        self._chain = Chain(Store(url, source["storage_options"]))
        self._subscriber = ManifestSubscriber(
            url, source["storage_options"], relay=source.get("relay")
        )
        self._fleet = FleetMember(source)
        self._loaded: dict[str, Path] = {}  # The versions' directories, in the order of loading.
        self._holding = Holding(None, None, 0)
        self._announced: Target | None = None

    def look(self) -> Holding:
        try:
            self._check_awake()
            self._list_loaded()
        except RefitError:
            self._leave_fleet()
            raise
        newest = next(reversed(self._loaded.values()), None)
        match = None if newest is None else _DIRECTORY.fullmatch(newest.name)
        if match:
            self._holding = Holding(int(match[1]), match[2], int(match[3]))
        else:
            self._holding = Holding(None, None, 0)
            self._leave_fleet()
        return self._holding

    def update(self, target: Target, rollout: Rollout) -> Update | None:
        if target.matches(*self._holding[:2]):
            self._announce(target)
            rollout.note_served(target)
            return None
        started = time.perf_counter()
        directory = self._write(target)
        stage_seconds = time.perf_counter() - started

        name = f"{self._adapter}@{target.version}"
        with rollout.turn(self, target):
            self._check_awake()
            if name in self._loaded:  # As after a rollback. It must become the last one loaded.
                self._unload(name)
            body = {"lora_name": name, "lora_path": str(directory)}
            try:
                self.routes.request("/v1/load_lora_adapter", body)
            except Refused as error:
                raise RefitError(f"{error}\n{_SETUP}") from None
        # The one before stays, for clients that have just asked for it by its full name.
        for old in [x for x in self._loaded if x != name][:-1]:
            self._unload(old)
        self._list_loaded()
        self._announce(target)
        report = self._subscriber.last_pull
        assert report is not None
        return Update(report.store_bytes + report.relay_bytes, stage_seconds, 0.0)

    def close(self) -> None:
        self._fleet.close()
        self._subscriber.close()

    def _check_awake(self) -> None:
        if any(rank.asleep for rank in self.routes.ranks()):
            raise Asleep("It is asleep.")

    def _write(self, target: Target) -> Path:
        """Pulls a version, checks that it fits the server's model, and returns its directory."""
        tensors, manifest = self._subscriber.pull_with_manifest(target.version)
        if not target.matches(manifest.version, manifest.checksum):
            raise RefitError(f"The store's version {target.version} changed while it was read.")
        adapter = adapters.from_version(tensors, manifest.lora_scales, self._lora_alpha)

        # vLLM compares only the last part of a module's name, and drops what then fits no layer.
        weights = [f"{module}.weight" for module in adapter.modules if module != "lm_head"]
        unknown = self.routes.tell_ranks("unknown_tensors", names=weights)["results"][0]
        if unknown:
            raise MismatchError(
                f"The server's checkpoint lacks {len(unknown)} of the adapted weights, such as "
                f"{unknown[0]}. Give the adapters its names, with export.rename."
            )
        directory = (
            self._root / f"{manifest.version}-{manifest.checksum}-{manifest.non_finite or 0}"
        )
        with reporting(directory):
            (directory / _UNLOADED).unlink(missing_ok=True)
            # An earlier copy may be in use, so it is replaced file by file.
            adapters.write(directory, adapter)
        return directory

    def _unload(self, name: str) -> None:
        with contextlib.suppress(Refused):  # It may be gone already. If not, the next step fails.
            self.routes.request("/v1/unload_lora_adapter", {"lora_name": name})

    def _list_loaded(self) -> None:
        asked = time.time()
        content, headers = self.routes.request("/v1/models")
        if OLDEST_REQUEST_HEADER not in headers:
            raise RefitError(f"The server lacks jaxrefit's middleware.\n{_SETUP}")
        self._loaded = {}
        for model in json.loads(content)["data"]:
            match = VERSIONED_NAME.fullmatch(model["id"])
            if match and match[1] == self._adapter:
                # The plain name is listed too, under the full name that it stands for.
                self._loaded.pop(model["id"], None)
                self._loaded[model["id"]] = Path(model["root"])
        with reporting(self._root):
            self._delete_unused(asked - float(headers[OLDEST_REQUEST_HEADER]))

    def _delete_unused(self, oldest_request: float) -> None:
        """vLLM reads a directory again whenever a running request needs it, even once unloaded."""
        for directory in self._root.glob("*"):
            if directory in self._loaded.values() or not _DIRECTORY.fullmatch(directory.name):
                continue
            mark = directory / _UNLOADED
            if not mark.exists():
                mark.write_text(repr(time.time()))
            elif float(mark.read_text() or 0) < oldest_request:
                shutil.rmtree(directory)

    def _announce(self, target: Target) -> None:
        if self._announced != target and self._fleet.is_named:
            self._fleet.serve(self._chain.run_id(), self._chain.manifest(target.version))
        self._announced = target

    def _leave_fleet(self) -> None:
        self._fleet.leave()
        self._announced = None
