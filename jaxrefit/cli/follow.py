"""`jaxrefit follow`, which keeps vLLM servers current. It runs where JAX is not installed."""

import argparse
import math
import threading
import time
from concurrent import futures
from typing import Any

from jaxrefit.cli import interrupts, reports
from jaxrefit.cli.messages import print_error
from jaxrefit.core.errors import InputError, RefitError
from jaxrefit.files.access import local_path
from jaxrefit.integrations.vllm.client import PAUSE_MODES, Server, Target
from jaxrefit.replica.host_subscriber import HostSubscriber
from jaxrefit.store.backends import Store
from jaxrefit.store.chain import Chain

_POLL_SECONDS = 0.25  # Between looks at the store.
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
        help="hold the servers at this version, which may be an earlier one (default: the newest)",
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
        help="the publisher's relay, to which each server reports under its address",
    )
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=_seconds,
        default=1800.0,
        help="the longest that one request or one staging may take (default: %(default)g)",
    )
    parser.set_defaults(command=_follow)


def _follow(arguments: argparse.Namespace) -> int:
    try:
        url = arguments.url if "://" in arguments.url else str(local_path(arguments.url))
        options = reports.storage_options(arguments) or None
        store = HostSubscriber(url, options)
        source = {"url": url, "storage_options": options, "frozen": arguments.frozen}
        servers = [_server(address, source, arguments) for address in arguments.server]
        if len({server.address for server in servers}) < len(servers):
            raise InputError("--server: expected each address once.")
        watch = _Watch(Chain(Store(url, options)), arguments.version)
        with store:
            newest = store.latest()
            if arguments.once and newest is None:
                raise InputError(f"Nothing has been published in {url}. Check the URL.")
            if newest is None:
                _say(f"Waiting for the first version in {url}.")
            else:
                watch.note(newest)
            return _run(store, servers, watch, once=arguments.once)
    except RefitError as error:
        print_error(error)
        return reports.WRONG_CALL


def _server(address: str, source: dict[str, Any], arguments: argparse.Namespace) -> Server:
    if arguments.relay is not None:
        source = source | {"relay": arguments.relay, "name": address}
    return Server(address, source, arguments.pause_mode, arguments.timeout)


class _Watch:
    """The version that the servers should hold, and the signal to stop."""

    def __init__(self, chain: Chain, pinned: int | None) -> None:
        self._chain, self._pinned = chain, pinned
        self.target: Target | None = None
        self.stop = threading.Event()
        self._news = threading.Condition()
        self._last_read = -math.inf

    def note(self, newest: int) -> None:
        version = newest if self._pinned is None else self._pinned
        is_recent = time.monotonic() - self._last_read < _CHECK_SECONDS
        if is_recent and self.target is not None and self.target.version == version:
            return
        try:
            checksum = self._chain.manifest_checksum(version)
        except RefitError:  # A server that needs this manifest will report what is wrong with it.
            checksum = None
        with self._news:
            self.target, self._last_read = Target(version, checksum), time.monotonic()
            self._news.notify_all()

    def end(self) -> None:
        with self._news:
            self.stop.set()
            self._news.notify_all()

    def wait_for_another(self, target: Target | None, seconds: float) -> None:
        with self._news:
            self._news.wait_for(lambda: self.target != target or self.stop.is_set(), seconds)


def _run(store: HostSubscriber, servers: list[Server], watch: _Watch, *, once: bool) -> int:
    """Each server has a thread, so a slow or absent one does not hold up the others."""
    # After a signal, the pool waits for the updates that have already paused their servers.
    with interrupts.cleaning_up(), futures.ThreadPoolExecutor(len(servers)) as pool:
        try:
            jobs = [pool.submit(_keep_current, server, watch, once=once) for server in servers]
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


def _keep_current(server: Server, watch: _Watch, *, once: bool) -> bool:
    """Updates one server until it is told to stop, and returns whether the last try succeeded."""
    last_problem, retry_seconds = None, _CHECK_SECONDS
    while not watch.stop.is_set():
        target = watch.target
        if target is None:
            watch.wait_for_another(None, _CHECK_SECONDS)
            continue
        try:
            update = server.update(target, watch.stop)
        except RefitError as error:
            problem = f"{server.address} did not get version {target.version}. {error}"
            if problem != last_problem:
                print_error(RefitError(problem))
            last_problem, retry_seconds = problem, min(2 * retry_seconds, _LONGEST_RETRY_SECONDS)
        else:
            if update is not None:
                _say(
                    f"{server.address} serves version {target.version}: staged in "
                    f"{update.stage_seconds:.2f} s, paused for {update.pause_seconds:.3f} s."
                )
            elif (once or last_problem) and not watch.stop.is_set():
                _say(f"{server.address} already serves version {target.version}.")
            last_problem, retry_seconds = None, _CHECK_SECONDS
        if once:
            break
        watch.wait_for_another(target, retry_seconds)
    return last_problem is None


def _say(line: str) -> None:
    print(f"{line}\n", end="", flush=True)  # In one write, since threads share the output.


def _seconds(text: str) -> float:
    seconds = float(text)
    if not (math.isfinite(seconds) and 0 < seconds <= 1e6):
        raise argparse.ArgumentTypeError(f"expected seconds, above 0 and up to 1e6, found {text!r}")
    return seconds
