"""Spreads requests over vLLM servers, and keeps only the samples that are fresh enough."""

import collections
import time
from collections.abc import Mapping, Sequence
from concurrent import futures
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np

import jaxrefit as jr
from jaxrefit.core.threads import Job
from jaxrefit.integrations.tunix.servers import Member, Servers
from jaxrefit.integrations.tunix.steps import StepPublisher
from jaxrefit.integrations.vllm.routes import Refused, Routes

_REQUESTS_PER_SERVER = 256  # vLLM's usual batch. Each open request takes a thread and a socket.
_POLL_SECONDS = 0.1


class Sample(NamedTuple):
    """One completion.

    Attributes:
        tokens: ``[length]``, with the token that stopped it.
        logprobs: ``[length]``, or empty if none were asked for.
        labels: What the server called the weights that made it. A long sample may span two.
    """

    tokens: np.ndarray
    logprobs: np.ndarray
    labels: list[str]


class Batch(NamedTuple):
    """The samples of some requests, with each one's lag, and what it took to get them."""

    samples: list[Sample]
    lags: list[int]
    repeated: int
    wait_seconds: float


class _Span(msgspec.Struct):
    version: str


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float]


class _Choice(msgspec.Struct):
    token_ids: list[int]
    finish_reason: str
    weight_versions: list[_Span]
    logprobs: _Logprobs | None = None


class _Answer(msgspec.Struct):
    choices: tuple[_Choice]


def complete(routes: Routes, request: Mapping[str, Any]) -> Sample:
    """Makes one request. It raises ``InputError`` if sending it again could not help."""
    try:
        answer = routes.call("/v1/completions", request)
    except Refused as error:
        if str(error).startswith("/v1/completions answered 400"):
            raise jr.InputError(f"{routes.address} refuses to sample so. {error}") from None
        raise
    try:
        (choice,) = msgspec.convert(answer, _Answer).choices
    except msgspec.ValidationError as error:
        raise jr.RefitError(f"Its answer is not that of vLLM 0.36 or later: {error}.") from None
    if choice.finish_reason not in ("stop", "length"):
        raise jr.RefitError(f"It ended a request with {choice.finish_reason!r}.")
    return Sample(
        tokens=np.array(choice.token_ids, np.int32),
        logprobs=np.array(choice.logprobs.token_logprobs if choice.logprobs else [], np.float32),
        labels=[span.version for span in choice.weight_versions],
    )


class Sampling:
    """One batch of requests. One whose server fails, or whose sample is stale, is sent again."""

    def __init__(
        self,
        requests: Sequence[Mapping[str, Any]],
        servers: Servers,
        steps: StepPublisher,
        max_lag: int,
        timeout: float,
    ) -> None:
        self._requests = requests
        self._servers = servers
        self._steps = steps
        self._max_lag = max_lag
        self._timeout = timeout
        self._unsent = collections.deque(range(len(requests)))
        self._running: dict[Job[Sample], tuple[int, Member]] = {}
        self._samples: dict[int, Sample] = {}
        self._repeated = 0
        self._wait_seconds = 0.0
        self._failing_since: float | None = None  # With no good sample since.

    def run(self) -> Batch:
        while True:
            while self._unsent or self._running:
                self._send()
                futures.wait(self._running, _POLL_SECONDS, futures.FIRST_COMPLETED)
                self._collect()

            # A learner that syncs while it samples may have outdated the samples that came first.
            samples = [self._samples[index] for index in range(len(self._requests))]
            lags = [self._lag(sample) for sample in samples]
            stale = [index for index, lag in enumerate(lags) if lag > self._max_lag]
            if not stale:
                return Batch(samples, lags, self._repeated, self._wait_seconds)
            for index in stale:
                self._send_again(index, f"A sample had a lag of {lags[index]}.")

    def _send(self) -> None:
        if not self._unsent:
            return
        if self._running:
            ready = self._servers.ready()
        else:
            started = time.monotonic()
            ready = self._servers.wait_until_ready()
            self._wait_seconds += time.monotonic() - started
        while self._unsent and ready:
            member = min(ready, key=lambda member: (len(member.requests), member.sent))
            if len(member.requests) >= _REQUESTS_PER_SERVER:
                if not self._running:  # Other batches fill the servers.
                    time.sleep(_POLL_SECONDS)
                return
            index = self._unsent.popleft()
            job = Job(partial(complete, member.routes, self._requests[index]), daemon=True)
            member.sent += 1
            member.requests.add(job)
            job.add_done_callback(member.requests.discard)
            self._running[job] = (index, member)

    def _collect(self) -> None:
        for job, (index, member) in list(self._running.items()):
            if job.done():
                del self._running[job]
                self._keep(job, index, member)
            elif member.is_silent:  # Its request may hang for as long as the timeout.
                del self._running[job]
                member.requests.discard(job)
                self._send_again(index, f"{member.routes.address}: {member.fault}")

    def _keep(self, job: Job[Sample], index: int, member: Member) -> None:
        try:
            sample = job.result()
            lag = self._lag(sample)
        except jr.InputError:
            raise
        except jr.RefitError as error:
            self._servers.pass_over(member, str(error))
            self._send_again(index, f"{member.routes.address}: {error}")
            return
        if lag > self._max_lag:
            self._send_again(index, f"{member.routes.address}: A sample had a lag of {lag}.")
        else:
            self._samples[index] = sample
            self._failing_since = None

    def _send_again(self, index: int, reason: str) -> None:
        if self._failing_since is None:
            self._failing_since = time.monotonic()
        if time.monotonic() - self._failing_since > self._timeout:
            raise jr.RefitError(
                f"Every request has failed for {self._timeout:g} seconds, which is "
                f"rollout_engine's timeout. {reason}"
            )
        self._unsent.append(index)
        self._repeated += 1

    def _lag(self, sample: Sample) -> int:
        """The lag of a sample's oldest token. It raises if this run did not make those weights."""
        lags = []
        for label in sample.labels or [""]:
            lag = self._steps.lag(int(label)) if label.isdecimal() else None
            if lag is None:
                raise jr.RefitError(f"It sampled from {label!r}, which is no version of this run.")
            lags.append(lag)
        return max(lags)
