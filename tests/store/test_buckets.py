"""What a store in a bucket does about odd URLs, forks, stalls and Google's kinds of credentials."""

import json
import os
import subprocess
import sys
import threading
from datetime import timedelta

import pytest

import jaxrefit as jr
from benchmarks.services import mock_bucket
from jaxrefit.store.backends import Store, is_permanent
from tests.buckets import federated_credentials


@pytest.mark.parametrize("name", ["trial#1", "run?sig=secret", "a%41", "a/../b", "a\tb"])
def test_a_url_that_could_name_another_store_is_refused(name, s3):
    with pytest.raises(jr.InputError, match=r"[Ee]xpected a") as caught:
        jr.Publisher(f"s3://box/{name}", storage_options=s3.options)
    assert "secret" not in str(caught.value)


def test_a_url_is_taken_as_it_was_typed(s3):
    Store("s3://box//50% é=[1] /", s3.options).create("key", [b""])
    assert list(s3.objects) == ["50% é=[1] /key"]


FORKS = """
import json, os, sys
import jaxrefit as jr
from jaxrefit.files.access import resolve

subscriber = jr.HostSubscriber(sys.argv[1], storage_options=json.loads(sys.argv[2]))

def in_a_child(call):
    if os.fork() == 0:
        try:
            print(call(), flush=True)
        except jr.InputError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()

in_a_child(subscriber.latest)
subscriber.latest()
in_a_child(subscriber.wait)
in_a_child(lambda: resolve(sys.argv[1]))
print(subscriber.latest())
"""


def test_a_forked_child_works_until_its_parent_has_made_a_request_and_is_then_refused():
    with mock_bucket("s3") as bucket:
        environment = os.environ | {
            "AWS_ENDPOINT_URL_S3": bucket.options["endpoint"],
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
        }
        command = [sys.executable, "-c", FORKS, bucket.url(), json.dumps(bucket.options)]
        output = subprocess.check_output(command, env=environment, text=True, timeout=120)
    before, *refusals, after = output.splitlines()
    assert before == after == "None"
    assert ['get_context("spawn")' in line for line in refusals] == [True, True]


@pytest.fixture
def stalled(s3):
    """A store with a retry time of half a second, and the requests that it has left unanswered."""
    released = threading.Event()
    unanswered = []

    def stall(method, key, serve):
        unanswered.append(method)
        released.wait(60)
        return serve()

    s3.hook = stall
    store = Store(s3.url(), s3.options)
    store.backend.retries = store.backend.retries._replace(seconds=0.5)
    yield store, unanswered
    released.set()


def test_a_stalled_commit_ends_with_its_retry_time_and_then_asks_nothing_more(stalled):
    store, unanswered = stalled
    with pytest.raises(jr.StoreError, match=r"write key .* did not answer within 0\.5 seconds"):
        store.commit("key", [b""])
    assert "GET" not in unanswered


def test_the_requests_of_one_call_share_the_retry_time(stalled, s3):
    store, _ = stalled
    with store.one_call():
        with pytest.raises(jr.StoreError, match="did not answer"):
            store.read("key")
        s3.hook = None
        with pytest.raises(jr.StoreError, match="did not answer"):
            store.create("late", [b""])
    store.backend.retries = store.backend.retries._replace(seconds=60)
    with store.one_call():
        assert store.create("late", [b""])


@pytest.mark.parametrize(
    ("timeout", "seconds"),
    [(timedelta(seconds=3690.5), 3690), ("10 minutes", 600), ("900ms", 180), ("5s", 180)],
)
def test_a_request_may_take_as_long_as_its_own_timeout(timeout, seconds, s3):
    s3.options["client_options"]["timeout"] = timeout
    assert Store(s3.url(), s3.options).backend.retries.seconds == seconds


@pytest.fixture
def google(monkeypatch, tmp_path):
    """A mock of Cloud Storage that also hands out tokens, and a way to sign in to it."""
    for name in list(os.environ):
        if name.startswith("GOOGLE_"):
            monkeypatch.delenv(name)
    with mock_bucket("gs") as bucket:
        address = f"http://127.0.0.1:{bucket.server_port}"
        options = {"base_url": address, "client_options": {"allow_http": True}}
        federated = federated_credentials(tmp_path, f"{address}/sign-in/exchange")
        user = dict.fromkeys(["client_id", "client_secret", "refresh_token"], "dummy")
        impersonated = {
            "type": "impersonated_service_account",
            "source_credentials": user | {"type": "authorized_user"},
            "service_account_impersonation_url": f"{address}/a@b.c:generateAccessToken",
        }

        def sign_in(kind):
            file = tmp_path / "credentials.json"
            file.write_text(
                json.dumps({"federated": federated, "impersonated": impersonated}[kind])
            )
            monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(file))
            return Store(bucket.url(), options)

        yield bucket, options, sign_in


def test_a_store_opens_with_impersonated_credentials(google):
    """Google's library sends these only to Google, so no request is made."""
    _, _, sign_in = google
    assert sign_in("impersonated").name == "gs://bucket/run"


def test_a_store_signs_in_with_federated_credentials_despite_an_outage(google, monkeypatch):
    bucket, _, sign_in = google
    tokens = {"access_token": "federated", "expires_in": 3600}
    outages = [None]
    presented = []
    serve_object = bucket.serve

    def hand_out_tokens(method, key, serve):
        if method != "POST":
            return serve()
        return outages.pop() if outages else (200, json.dumps(tokens).encode(), {})

    def note_token(client, method, key, query, headers, body):
        presented.append(headers["Authorization"])
        return serve_object(client, method, key, query, headers, body)

    bucket.hook = hand_out_tokens
    monkeypatch.setattr(bucket, "serve", note_token)
    assert sign_in("federated").commit("key", [b"data"])
    assert (presented, outages) == (["Bearer federated"], [])


def test_missing_credentials_and_a_missing_library_are_named(google, monkeypatch):
    bucket, options, sign_in = google
    with pytest.raises(jr.StoreError, match="found no Google Cloud credentials") as caught:
        Store(bucket.url(), options).read("key")
    assert is_permanent(caught.value)
    monkeypatch.setitem(sys.modules, "google.auth.transport.requests", None)
    with pytest.raises(jr.InputError, match=r"install jaxrefit\[gcs\]"):
        sign_in("federated")
