"""What `jaxrefit follow` tells of its servers: sentences or JSON lines, and Prometheus metrics."""

import json
import time
from typing import Any

from jaxrefit.cli.messages import print_error
from jaxrefit.core.errors import InputError, RefitError
from jaxrefit.integrations.vllm.rollout import Update
from jaxrefit.integrations.vllm.routes import Routes

_GAUGES = {
    "version": "The version that all of the server's ranks hold, or -1.",
    "lag_versions": "The store's newest version less the server's.",
    "current": "1 if the server was last found at the version that it should hold.",
}
_COUNTERS = {
    "updates": "The versions that the server has taken.",
    "failures": "The tries that failed.",
    "bytes": "What the server has downloaded for its updates.",
    "staging_seconds": "The time that it has spent staging, while it served.",
    "paused_seconds": "The time that it has been paused for its updates.",
}


class Metrics:
    """Serves each server's numbers to Prometheus, labelled with its name in the fleet."""

    def __init__(self, host: str, port: int) -> None:
        try:
            import prometheus_client as prometheus
        except ImportError:
            raise InputError("--metrics needs a package: pip install prometheus-client") from None
        registry = prometheus.CollectorRegistry()
        self._metrics: dict[str, Any] = {}
        for kind, helps in ((prometheus.Gauge, _GAUGES), (prometheus.Counter, _COUNTERS)):
            for name, text in helps.items():
                full_name = f"jaxrefit_server_{name}"
                self._metrics[name] = kind(full_name, text, ["server"], registry=registry)
        try:
            self._listener, _ = prometheus.start_http_server(port, host, registry)
        except OSError as error:
            raise InputError(f"--metrics: cannot listen on {host}:{port}: {error}.") from None

    def record(self, server: str, **numbers: float) -> None:
        """Sets the gauges, and adds to the counters."""
        for name in _COUNTERS:
            self._metrics[name].labels(server).inc(numbers.pop(name, 0))
        for name, number in numbers.items():
            self._metrics[name].labels(server).set(number)

    def close(self) -> None:
        self._listener.shutdown()
        self._listener.server_close()


class Output:
    """The command's output, which the servers' threads share."""

    def __init__(self, as_json: bool, metrics: Metrics | None) -> None:
        self._as_json = as_json
        self._metrics = metrics

    def say(self, event: str, message: str, **fields: Any) -> None:
        line = message
        if self._as_json:
            line = json.dumps({"time": time.time(), "event": event, **fields, "message": message})
        if event == "error" and not self._as_json:
            print_error(RefitError(message))
        else:
            print(f"{line}\n", end="", flush=True)  # In one write, so that lines never mix.

    def record(self, server: str, **numbers: float) -> None:
        if self._metrics is not None:
            self._metrics.record(server, **numbers)


class ServerLog:
    """The events of one server. An event that repeats the one before it is not printed.

    Attributes:
        version: What the server was last found to hold.
        newest: The store's newest version.
    """

    def __init__(self, output: Output, routes: Routes) -> None:
        self.version: int | None = None
        self.newest = 0
        self._output = output
        self._address = routes.address
        self._name = routes.name
        self._last_message: str | None = None

    def updated(self, version: int, update: Update) -> None:
        self.version = version
        self._record(
            current=1,
            updates=1,
            bytes=update.nbytes,
            staging_seconds=update.stage_seconds,
            paused_seconds=update.pause_seconds,
        )
        self._last_message = None
        self._say(
            "updated",
            f"serves version {version}: staged in {update.stage_seconds:.2f} s, paused for "
            f"{update.pause_seconds:.3f} s.",
            bytes=update.nbytes,
            stage_seconds=update.stage_seconds,
            pause_seconds=update.pause_seconds,
        )
        self._last_message = f"already serves version {version}."

    def current(self) -> None:
        self._record(current=1)
        self._say("current", f"already serves version {self.version}.")

    def held_back(self, version: int, non_finite: int | None, own: int) -> None:
        self._record(current=0)
        self._say(
            "held_back",
            f"is not given version {version}, which has {non_finite} NaN or infinite weights where "
            f"the server has {own}. To load it anyway, pass --version {version}.",
        )

    def asleep(self, error: RefitError) -> None:
        self._record(current=0)
        self._say("asleep", f"is left alone until it wakes or resumes. {error}")

    def failed(self, version: int, error: RefitError) -> None:
        self._record(current=0, failures=1)
        self._say("error", f"did not get version {version}. {error}")

    @property
    def _lag(self) -> int:
        return self.newest - (-1 if self.version is None else self.version)

    def _record(self, **numbers: float) -> None:
        version = -1 if self.version is None else self.version
        self._output.record(self._name, version=version, lag_versions=self._lag, **numbers)

    def _say(self, event: str, message: str, **fields: float) -> None:
        if message != self._last_message:
            self._output.say(
                event,
                f"{self._address} {message}",
                server=self._name,
                version=self.version,
                lag=self._lag,
                **fields,
            )
        self._last_message = message
