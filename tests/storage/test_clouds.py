"""Azure on Azurite, and Google's and Amazon's buckets on SeaweedFS: addresses, endpoints and refusals."""

import os
import re

import pytest
import torch.distributed as dist
from obstore.store import from_url

from shardload import CheckpointError, Layout, load_shard, open_checkpoint
from shardload.errors import masked_source
from tests.support.azurite import ACCOUNT, AZURITE, KEY, azure_server
from tests.support.checking import assert_same_weights, read_all
from tests.support.ranks import on_ranks, outcomes
from tests.support.servers import WEED, s3_server, web_server

HOST = f"{ACCOUNT}.dfs.core.windows.net"
# Each cloud's name for the endpoint, its other spellings as options, and its variables.
ENDPOINTS = {
    "az": (
        "endpoint",
        "azure_endpoint azure_storage_endpoint AZURE_STORAGE_ENDPOINT",
        "AZURE_ENDPOINT AZURE_STORAGE_ENDPOINT",
    ),
    "gs": ("base_url", "google_base_url GOOGLE_BASE_URL endpoint", "GOOGLE_BASE_URL"),
    "s3": (
        "endpoint",
        "endpoint_url aws_endpoint aws_endpoint_url AWS_ENDPOINT_URL aws_endpoint_url_s3",
        "AWS_ENDPOINT AWS_ENDPOINT_URL AWS_ENDPOINT_URL_S3",
    ),
}


@pytest.fixture(autouse=True)
def no_real_cloud(monkeypatch, tmp_path):
    """Should a fault lose the endpoint, the request for the real cloud ends at a proxy that serves nothing."""
    for name in [variable for variable in os.environ if variable.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    with web_server(tmp_path) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        yield


def upload(folder, url, options):
    store = from_url(url, client_options={"allow_http": True}, **options)
    for path in folder.iterdir():
        store.put(path.name, path)


@pytest.fixture(scope="module")
def az(moe, tmp_path_factory):
    if AZURITE is None:
        pytest.skip("needs Azurite; launch/azurite.sh installs it")
    with azure_server(tmp_path_factory.mktemp("azurite"), ["models", "others"]) as options:
        upload(moe, "az://models/moe", options)
        upload(moe, "az://others/moe", options)
        yield options


@pytest.fixture(scope="module")
def s3(moe, tmp_path_factory):
    if WEED is None:
        pytest.skip("needs SeaweedFS; launch/seaweedfs.sh installs it")
    with s3_server(tmp_path_factory.mktemp("seaweedfs"), is_public=True) as options:
        upload(moe, "s3://models/moe", options)
        yield options


@pytest.fixture(scope="module")
def gs(s3):
    """obstore speaks Google's XML API, which is S3's. SeaweedFS knows no sign-in of Google's."""
    return {"base_url": s3["endpoint"], "skip_signature": True}


@pytest.fixture(params=ENDPOINTS)
def cloud(request):
    return request.param, request.getfixturevalue(request.param)


def shard_of(rank, urls, options):
    checkpoint = open_checkpoint(urls[rank], group=dist.group.WORLD, storage_options=options)
    return load_shard(checkpoint, Layout(tp=2), group=dist.group.WORLD).tensors


def test_two_ranks_load_what_they_would_from_a_disk(cloud, moe):
    scheme, options = cloud
    for rank, tensors in enumerate(on_ranks(2, shard_of, [f"{scheme}://models/moe"] * 2, options)):
        assert_same_weights(tensors, load_shard(moe, Layout(tp=2), rank=rank).tensors)


def test_every_spelling_of_the_endpoint_reaches_the_server(cloud, moe, monkeypatch):
    scheme, options = cloud
    own_name, spellings, variables = ENDPOINTS[scheme]
    keys, endpoint = {key: value for key, value in options.items() if key != own_name}, options[own_name]
    names = open_checkpoint(moe).weights.keys()

    def opens(**more):
        return open_checkpoint(f"{scheme}://models/moe", storage_options=keys | more).weights.keys() == names

    for spelling in spellings.split():
        assert opens(**{spelling: endpoint})
        assert opens(config={spelling: endpoint})
    for variable in variables.split():
        with monkeypatch.context() as patch:
            patch.setenv(variable, endpoint)
            assert opens()
    prefix = variables.partition("_")[0].lower()
    assert opens(**{own_name: endpoint, f"{prefix}_allow_http": "true", "timeout": "60s"})


def test_a_variable_never_takes_the_place_of_the_endpoint_that_is_given(cloud, moe, monkeypatch):
    scheme, options = cloud
    with web_server(moe) as other:
        for variable in ENDPOINTS[scheme][2].split():
            monkeypatch.setenv(variable, other.url)
            if variable == "AWS_ENDPOINT_URL_S3":
                with pytest.raises(CheckpointError, match=f"would use {variable} in place of `endpoint`"):
                    open_checkpoint(f"{scheme}://models/moe", storage_options=options)
            else:
                assert open_checkpoint(f"{scheme}://models/moe", storage_options=options).weights
        assert not other.requests


def test_what_asking_again_cannot_mend_is_refused_at_the_first_attempt(cloud):
    scheme, options = cloud
    own_name = ENDPOINTS[scheme][0]
    cases = [
        ("absent/moe", {}, "was refused.*404.*bucket or container does not exist"),
        ("models/absent", {}, "models/absent does not exist"),
        ("models/moe", {"allow_http": False}, "was refused.*needs allow_http=True"),
        ("models/moe", {own_name: options[own_name].removeprefix("http://")}, "must start with https:// or http://"),
        ("models/moe", {"endpoint_url": f"{options[own_name]}/other"}, "different endpoints"),
    ]
    if scheme == "az":
        cases.append(("No_Such_Name/moe", {}, "was refused.*400.*Check the name"))
        cases.append(("models/moe", {"account_key": KEY[4:]}, "was refused.*403.*Check the keys"))
    for path, changes, message in cases:
        with pytest.raises(CheckpointError, match=message) as caught:
            open_checkpoint(f"{scheme}://{path}", storage_options=options | changes)
        assert not re.search(f"attempts|{KEY[4:]}", str(caught.value))


def test_a_bucket_in_another_region_is_asked_once(moe):
    """S3 answers with a redirect that has no address."""
    with web_server(moe) as server:
        server.refusal = lambda path: (301, {})
        with pytest.raises(CheckpointError, match="Give the bucket's `region`"):
            open_checkpoint("s3://models/moe", storage_options={"endpoint": server.url, "skip_signature": True})
        assert len(server.requests) == 1


@pytest.mark.parametrize(
    "url",
    [
        *(f"{scheme}://models/moe" for scheme in ("az", "azure", "abfs", "abfss", "adl")),
        *(f"{scheme}://models@{HOST}/moe" for scheme in ("az", "abfs", "abfss")),
    ],
)
def test_the_source_of_an_azure_checkpoint_opens_it_again(url, az, moe):
    checkpoint = open_checkpoint(url, storage_options=az)
    assert checkpoint.source == url
    assert_same_weights(read_all(checkpoint), read_all(open_checkpoint(moe)))


def test_the_container_in_an_address_is_no_secret_and_tells_sources_apart(az):
    with pytest.raises(CheckpointError, match=f"abfss://absent@{HOST}/moe was refused"):
        open_checkpoint(f"abfss://absent@{HOST}/moe", storage_options=az)
    with pytest.raises(CheckpointError, match=f"account_name '{ACCOUNT}', and `account_name` is another"):
        open_checkpoint(f"abfss://models@{HOST}/moe", storage_options=az | {"account_name": "another"})
    for error in outcomes(2, shard_of, [f"abfss://models@{HOST}/moe", f"abfss://others@{HOST}/moe"], az):
        assert isinstance(error, CheckpointError)
        assert "disagree on the source" in str(error)
    assert masked_source(f"abfss://models@{HOST}/moe?sig=secret") == f"abfss://models@{HOST}/moe"
    for credentials in ("models:secret", "secret==", "me@there:secret", "me@there:secret/more"):
        assert masked_source(f"abfss://{credentials}@{HOST}/moe") == f"abfss://{HOST}/moe"
