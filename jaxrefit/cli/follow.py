"""`jaxrefit follow`, which keeps vLLM servers current. It runs where JAX is not installed."""

import argparse
import contextlib
import math
import threading
import time
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

from jaxrefit.cli import interrupts, reports
from jaxrefit.cli.arguments import add_lora_alpha, positive_number
from jaxrefit.cli.follow_output import Metrics, Output, ServerLog
from jaxrefit.core.errors import InputError, RefitError
from jaxrefit.files.access import local_path
from jaxrefit.integrations.vllm.adapters import AdapterServer
from jaxrefit.integrations.vllm.client import PAUSE_MODES, Server
from jaxrefit.integrations.vllm.rollout import Member, Rollout, Stopped
from jaxrefit.integrations.vllm.routes import Asleep, Routes
from jaxrefit.integrations.vllm.versions import SoundVersions, Target
from jaxrefit.replica.host_subscriber import HostSubscriber
from jaxrefit.store.backends import Store
from jaxrefit.store.chain import Chain

_POLL_SECONDS = 0.25  # Between looks at the store, or at a server that sleeps.
_CHECK_SECONDS = 2.0  # Between looks at a server that is current, and may have restarted.
_LONGEST_RETRY_SECONDS = 60.0


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Each server downloads and verifies a version while it serves, and pauses only to load it. "
        "With --once, it exits with 1 if a server was not updated. A wrong call exits with 2."
    )
    reports.add_url(parser, "a store, as the servers reach it")
    parser.add_argument(
        "--server",
        metavar="ADDRESS",
        action="extend",
        nargs="+",
        required=True,
        help="one or more vLLM servers, such as http://127.0.0.1:8000",
    )
    parser.add_argument(
        "--version",
        metavar="N",
        type=reports.count,
        help="hold the servers at this version, which may be an earlier one or have NaN "
        "(default: the newest that has no more NaN or infinite weights than the server)",
    )
    parser.add_argument("--once", action="store_true", help="update each server once, and exit")
    parser.add_argument(
        "--frozen",
        metavar="PATTERN",
        action="append",
        help="tensors that keep the checkpoint's values, such as 'visual.*'; may be repeated",
    )
    parser.add_argument(
        "--pause-mode",
        choices=PAUSE_MODES,
        default="keep",
        help="keep running requests and compute them again with the new weights, wait for them, "
        "or abort them (default: %(default)s)",
    )
    parser.add_argument(
        "--relay",
        metavar="URL",
        help="the publisher's relay, to which each server reports its version",
    )
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=positive_number,
        default=1800.0,
        help="the longest that one request or one staging may take (default: %(default)g)",
    )
    parser.add_argument(
        "--max-paused",
        metavar="N",
        type=reports.count,
        help="how many servers may be paused at once, after one has taken the version "
        "(default: half of them, or the only one)",
    )
    parser.add_argument(
        "--adapter",
        metavar="NAME",
        help="the store holds a LoRA adapter, to serve as the model NAME with no pause",
    )
    parser.add_argument(
        "--adapter-dir",
        metavar="DIR",
        default="~/.cache/jaxrefit/adapters",
        help="where to write the adapter for the servers to read (default: %(default)s)",
    )
    add_lora_alpha(parser)
    parser.add_argument("--json", action="store_true", help="print a JSON object for each event")
    parser.add_argument(
        "--metrics",
        metavar="[HOST:]PORT",
        type=_host_and_port,
        help="serve Prometheus metrics there (default host: 127.0.0.1)",
    )
    parser.set_defaults(command=_follow)


def _follow(arguments: argparse.Namespace) -> int:
    output = Output(arguments.json, None)
    try:
        with contextlib.ExitStack() as stack:
            _check_options(arguments)
            url = arguments.url if "://" in arguments.url else str(local_path(arguments.url))
            options = reports.storage_options(arguments) or None
            store = stack.enter_context(HostSubscriber(url, options))
            servers = []
            for address in arguments.server:
                server = _server(address, {"url": url, "storage_options": options}, arguments)
                servers.append(stack.enter_context(contextlib.closing(server)))
            if len({server.routes.address for server in servers}) < len(servers):
                raise InputError("--server: expected each address once.")
            if arguments.metrics is not None:
                metrics = stack.enter_context(contextlib.closing(Metrics(*arguments.metrics)))
                output = Output(arguments.json, metrics)

            watch = _Watch(Chain(Store(url, options)), arguments.version, output)
            newest = store.latest()
            if newest is not None:
                watch.note(newest)
            elif arguments.once:
                raise InputError(f"Nothing has been published in {url}. Check the URL.")
            else:
                output.say("waiting", f"Waiting for the first version in {url}.")
            if arguments.once and watch.goal is None:
                return 1
            rollout = Rollout(
                servers, arguments.max_paused or max(1, len(servers) // 2), watch.stop
            )
            tenders = [_Tender(x, watch, rollout, ServerLog(output, x.routes)) for x in servers]
            return _run(store, tenders, watch, once=arguments.once)
    except RefitError as error:
        output.say("error", str(error))
        return reports.WRONG_CALL


def _check_options(arguments: argparse.Namespace) -> None:
    if arguments.max_paused == 0:
        raise InputError("--max-paused: expected at least 1, found 0.")
    if arguments.adapter is None and arguments.lora_alpha is not None:
        raise InputError("--lora-alpha: expected --adapter as well.")
    if arguments.adapter is not None and arguments.frozen:
        raise InputError("--frozen: with --adapter, all of the checkpoint keeps its values.")


def _server(address: str, source: dict[str, Any], arguments: argparse.Namespace) -> Member:
    routes = Routes(address, arguments.timeout)
    if arguments.relay is not None:
        source = source | {"relay": arguments.relay, "name": routes.name}
    if arguments.adapter is None:
        source = source | {"frozen": arguments.frozen}
        return Server(routes, source, arguments.pause_mode, arguments.timeout)
    directory = Path(arguments.adapter_dir).expanduser().absolute()
    return AdapterServer(routes, source, arguments.adapter, directory, arguments.lora_alpha)


class _Goal(NamedTuple):
    """The version that the servers should hold, and the store's newest."""

    target: Target
    newest: int


class _Watch:
    """What the store has for the servers, and the signal to stop."""

    def __init__(self, chain: Chain, pinned: int | None, output: Output) -> None:
        self.goal: _Goal | None = None
        self.stop = threading.Event()
        self._chain = chain
        self._pinned = pinned
        self._output = output
        self._sound = SoundVersions(chain)
        self._news = threading.Condition()
        self._last_read = -math.inf
        self._last_newest: int | None = None
        self._last_problem: str | None = None

    def note(self, newest: int) -> None:
        if newest == self._last_newest and time.monotonic() - self._last_read < _CHECK_SECONDS:
            return
        self._last_newest = newest
        self._last_read = time.monotonic()
        try:
            target = self._read(newest)
        except RefitError as error:  # Nothing is known of its weights, so no server gets it.
            problem = f"Version {newest} cannot be read. {error}"
            if problem != self._last_problem:
                self._output.say("error", problem)
            self._last_problem = problem
            return
        with self._news:
            self.goal = _Goal(target, newest)
            self._news.notify_all()

    def allowed(self, target: Target, most_non_finite: int) -> Target | None:
        """What a server with so many NaN or infinite weights gets in place of ``target``."""
        return target if self._pinned is not None else self._sound.newest(target, most_non_finite)

    def end(self) -> None:
        with self._news:
            self.stop.set()
            self._news.notify_all()

    def wait_for_another(self, goal: _Goal | None, seconds: float) -> None:
        with self._news:
            self._news.wait_for(lambda: self.goal != goal or self.stop.is_set(), seconds)

    def _read(self, newest: int) -> Target:
        if self._pinned is None:
            return Target.of(self._chain.manifest(newest))
        try:
            return Target(self._pinned, self._chain.manifest_checksum(self._pinned))
        except RefitError:  # A server that needs this manifest will report what is wrong with it.
            return Target(self._pinned, None)


class _Tender:
    """Keeps one server current."""

    def __init__(self, server: Member, watch: _Watch, rollout: Rollout, log: ServerLog) -> None:
        self._server = server
        self._watch = watch
        self._rollout = rollout
        self._log = log

    def run(self, *, once: bool) -> bool:
        """Goes on until it is told to stop, and returns whether the server was last current."""
        is_current = True
        retry_seconds = _CHECK_SECONDS
        while not self._watch.stop.is_set():
            goal = self._watch.goal
            if goal is None:
                self._watch.wait_for_another(None, _CHECK_SECONDS)
                continue
            is_current = False
            self._log.newest = goal.newest
            try:
                is_current = self._bring_to(goal.target)
                seconds = retry_seconds = _CHECK_SECONDS
            except Stopped:
                break
            except Asleep as error:
                self._log.asleep(error)
                seconds = _POLL_SECONDS
            except RefitError as error:
                self._log.failed(goal.target.version, error)
                seconds = retry_seconds = min(2 * retry_seconds, _LONGEST_RETRY_SECONDS)
            if once:
                break
            self._watch.wait_for_another(goal, seconds)
        return is_current

    def _bring_to(self, target: Target) -> bool:
        """Returns False if the version is held back."""
        holding = self._server.look()
        self._log.version = holding.version
        allowed = self._watch.allowed(target, holding.non_finite)
        if allowed is not None:
            update = self._server.update(allowed, self._rollout)
            if update is not None:
                self._log.updated(allowed.version, update)
            elif allowed == target:
                self._log.current()
        if allowed != target:
            self._log.held_back(target.version, target.non_finite, holding.non_finite)
        return allowed == target


def _run(store: HostSubscriber, tenders: list[_Tender], watch: _Watch, *, once: bool) -> int:
    """Each server has a thread, so a slow or absent one does not hold up the others."""
    # After a signal, the pool waits for the updates that have already paused their servers.
    with interrupts.cleaning_up(), futures.ThreadPoolExecutor(len(tenders)) as pool:
        try:
            jobs = [pool.submit(tender.run, once=once) for tender in tenders]
            while not once and not any(job.done() for job in jobs):
                # It never pulls, so this gives the newest version, or None during an outage.
                newest = store.wait(_POLL_SECONDS)
                if newest is not None:
                    watch.note(newest)
                time.sleep(_POLL_SECONDS)
            if not once:
                watch.end()
            return 0 if all(job.result() for job in futures.wait(jobs).done) else 1
        finally:
            watch.end()


def _host_and_port(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (port.isdecimal() and 0 < int(port) < 2**16):
        raise argparse.ArgumentTypeError(f"expected a port or HOST:PORT, found {text!r}")
    return host.strip("[]") or "127.0.0.1", int(port)
