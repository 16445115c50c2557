"""Stores on SeaweedFS and on Azurite, with real uploads.

SeaweedFS refuses the writes of Google's client, so a store that is read as gs:// is written as s3://.
"""

import json
import os
import pickle
import traceback
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple

import pytest
from obstore.store import from_url

from shardload import (
    CheckpointError,
    Layout,
    LayoutError,
    WeightFollower,
    WeightPublisher,
    from_tensors,
    load_shard,
    open_checkpoint,
)
from shardload.stores import buckets
from shardload.stores.store import place_of
from shardload.versioned.keeping import make_store
from tests.support.azurite import AZURITE, azure_server
from tests.support.checking import assert_same_weights, stored_tensors
from tests.support.commands import call, problems_of
from tests.support.publishing import nudge
from tests.support.servers import WEED, s3_server, web_server
from tests.support.steps import flipped, publish_steps
from tests.support.syncing import assert_as_loaded, exported, trainer

LAYOUT = Layout(tp=2, ep=2)
SECRETS = ("secret_access_key", "account_key")
WRITABLE = pytest.mark.parametrize("bucket", ["s3", "az"], indirect=True)


@pytest.fixture(scope="module", autouse=True)
def no_real_cloud(tmp_path_factory):
    """Should a fault lose the endpoint or the keys, the request ends at a proxy that serves nothing."""
    with web_server(tmp_path_factory.mktemp("nothing")) as proxy, pytest.MonkeyPatch.context() as patch:
        for name in [variable for variable in os.environ if variable.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
            patch.delenv(name)
        for name, value in {"https_proxy": proxy.url, "http_proxy": proxy.url, "no_proxy": "127.0.0.1"}.items():
            patch.setenv(name, value)
            patch.setenv(name.upper(), value)
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"):
            patch.setenv(name, proxy.url.removeprefix("http://"))
        yield
        assert proxy.requests == []


@pytest.fixture(scope="module")
def az(tmp_path_factory):
    if AZURITE is None:
        pytest.skip("needs Azurite; launch/azurite.sh installs it")
    with azure_server(tmp_path_factory.mktemp("azurite"), ["models"]) as options:
        yield options


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    if WEED is None:
        pytest.skip("needs SeaweedFS; launch/seaweedfs.sh installs it")
    with s3_server(tmp_path_factory.mktemp("seaweedfs"), is_public=True) as options:
        yield options


@pytest.fixture(scope="module")
def gs(s3):
    return {"base_url": s3["endpoint"], "skip_signature": True}


class Bucket(NamedTuple):
    url: str
    options: dict
    written_url: str
    written_options: dict

    @property
    def client(self):
        return from_url(self.written_url, client_options={"allow_http": True}, **self.written_options)

    @property
    def flags(self):
        return [f"--storage-option={key}={value}" for key, value in self.options.items()]

    @property
    def publishing(self):
        return {"storage_options": self.written_options}

    def names(self):
        return sorted(file["path"] for file in self.client.list().collect())

    def open(self, revision=None):
        return open_checkpoint(self.url, revision=revision, storage_options=self.options)

    @contextmanager
    def refusing(self, words):
        with pytest.raises(CheckpointError, match=words) as caught:
            yield
        self.assert_no_secret("".join(traceback.format_exception(caught.value)))

    def assert_no_secret(self, text):
        assert not [key for key in SECRETS if key in self.options and self.options[key] in text]


@pytest.fixture(params=["s3", "gs", "az"])
def bucket(request, tmp_path):
    path, cloud = f"models/runs/{tmp_path.name}", request.param
    writer = "s3" if cloud == "gs" else cloud
    return Bucket(
        f"{cloud}://{path}", request.getfixturevalue(cloud), f"{writer}://{path}", request.getfixturevalue(writer)
    )


@pytest.fixture
def model(tmp_path):
    """A state, its config, and a checkpoint to be like."""
    state, config = trainer(num_hidden_layers=1)
    return state, config, exported(state, config, tmp_path / "like", "w4a16")


def test_versions_are_published_followed_loaded_and_deleted(bucket, model, tmp_path, capsys):
    options = bucket.publishing | {"full_every": 3, "keep": 2}
    exports = publish_steps(*model, bucket.written_url, tmp_path, 3, **options)
    for version, export in exports.items():
        assert_same_weights(dict(bucket.open(str(version)).stream()), stored_tensors(export))
    shard = load_shard(bucket.open("2"), LAYOUT, rank=1, packed=True)
    bucket.assert_no_secret(pickle.dumps(shard).decode("latin-1"))
    follower = WeightFollower(shard, bucket.url, storage_options=bucket.options)
    assert follower.update().version == 3
    assert_as_loaded(shard, exports[3], LAYOUT, rank=1, packed=True)

    exports = publish_steps(*model, bucket.written_url, tmp_path, 2, **options)
    assert follower.update().version == 5
    assert_as_loaded(shard, exports[5], LAYOUT, rank=1, packed=True)
    assert {int(name.split("/")[1][:8]) for name in bucket.names() if "/" in name} == {4, 5}
    with bucket.refusing("Its versions are 4 to 5"):
        bucket.open("3")
    assert problems_of(capsys, bucket.url, "--deep", *bucket.flags) == []
    assert "version 5 of a store" in call(capsys, "inspect", bucket.url, *bucket.flags)[1]
    assert "in a local folder" in call(capsys, "load", bucket.url, "--verify", *bucket.flags)[2]


@WRITABLE
def test_a_large_file_is_uploaded_in_parts(bucket, monkeypatch):
    monkeypatch.setattr(buckets, "_PART_BYTES", 5 << 20)  # the least that S3 takes
    data = os.urandom((10 << 20) + 1)
    place_of(bucket.url, bucket.options).write("large", memoryview(data))
    reply = bucket.client.get("large")
    assert bucket.url.startswith("az") or reply.meta["e_tag"].strip('"').endswith("-3")
    assert bytes(reply.bytes()) == data


@WRITABLE
def test_of_two_publishers_the_second_is_refused(bucket, model, tmp_path, monkeypatch):
    state, config, like = model
    first, second = (WeightPublisher(from_tensors(state, config), bucket.url, like, **bucket.publishing) for _ in "12")
    create, export = buckets.BucketPlace.create, exported(state, config, tmp_path / "export", like)

    def create_too_late(*args):
        monkeypatch.undo()
        first.publish()
        return create(*args)

    monkeypatch.setattr(buckets.BucketPlace, "create", create_too_late)
    for _ in range(2):
        with pytest.raises(LayoutError, match="Give each trainer a store of its own"):
            second.publish()
    assert len({name.split("/")[1] for name in bucket.names() if name.startswith("data/")}) == 1
    assert_same_weights(dict(bucket.open().stream()), stored_tensors(export))
    nudge(state, 1)
    assert first.publish().version == 2


def test_a_missing_cut_emptied_or_flipped_object_is_named(bucket, model, tmp_path, capsys):
    publish_steps(*model, bucket.written_url, tmp_path, 2, **bucket.publishing)
    shard, client = load_shard(model[2], Layout(), rank=0, packed=True), bucket.client
    for name in [name for name in bucket.names() if name.endswith((".delta", ".safetensors", "1.json"))]:
        data = bytes(client.get(name).bytes())
        for damaged in (None, data[:20], b"", flipped(data, -3 if "00000001-" not in name else len(data) // 2)):
            client.delete(name) if damaged is None else client.put(name, damaged)
            problems = problems_of(capsys, bucket.url, "--deep", *bucket.flags)
            assert len(problems) == 1, problems
            assert name in problems[0]
            if "00000001-" in name and name.endswith(".delta") and damaged and len(damaged) == len(data):
                continue  # a load needs only the last version's checksums
            words = f"{name} is {'missing' if damaged is None else 'damaged'}"
            with bucket.refusing(words):
                load_shard(bucket.open(), Layout(), rank=0)
            with bucket.refusing(words):
                WeightFollower(shard, bucket.url, storage_options=bucket.options).update()
        client.put(name, data)
    assert_as_loaded(shard, model[2], Layout(), rank=0, packed=True)


@WRITABLE
def test_wrong_keys_are_refused_and_not_shown(bucket, model):
    state, config, like = model
    wrong = bucket._replace(options=bucket.options | {key: "d3Jvbmcga2V5" for key in SECRETS if key in bucket.options})
    with wrong.refusing("Check the keys"):
        WeightPublisher(from_tensors(state, config), wrong.url, like, storage_options=wrong.options)
    with wrong.refusing("Check the keys"):
        place_of(wrong.url, wrong.options).write("file", memoryview(b"data"))
    with wrong.refusing("Check the keys"):
        place_of(wrong.url, wrong.options).read(["file"])


class GooglesConditions(BaseHTTPRequestHandler):
    """Plays a bucket that lists nothing, and takes each name once if a write has Google's condition."""

    def do_GET(self):
        self._reply(200, b"<ListBucketResult></ListBucketResult>")

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        is_conditional = self.server.is_strict and self.headers["x-goog-if-generation-match"] == "0"
        is_taken = self.path in self.server.requests
        self.server.requests.append(self.path)
        self._reply(412 if is_conditional and is_taken else 200)

    def _reply(self, status, body=b""):
        self.send_response_only(status)
        self.send_header("ETag", '"1"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def test_googles_condition_is_sent_and_a_server_that_ignores_it_is_refused(tmp_path):
    account = json.dumps({"disable_oauth": True, "client_email": "", "private_key": "", "private_key_id": ""})
    with web_server(tmp_path) as server:
        server.RequestHandlerClass, server.is_strict = GooglesConditions, True
        place = place_of("gs://models/run", {"base_url": server.url, "service_account_key": account})
        make_store(place)
        assert [place.create("name", b"text") for _ in range(2)] == [True, False]
        server.is_strict = False
        with pytest.raises(LayoutError, match="ignores conditional writes"):
            make_store(place)
