"""S3: folders, side files and profiles, and a real server."""

import os
import sys

import pytest
import torch.distributed as dist

from shardload import CheckpointError, Layout, export_checkpoint, from_pretrained, load_shard, open_checkpoint
from shardload.storage.aws_profiles import profile_options
from tests.support.checking import assert_same_weights, read_all
from tests.support.making import DOWN, split_in_two, write_moe
from tests.support.ranks import on_ranks
from tests.support.servers import WEED, counting_proxy, s3_server, web_server

KEYS = {"access_key_id": "given-key", "secret_access_key": "given-secret"}


@pytest.fixture(autouse=True)
def own_aws_files(tmp_path, monkeypatch):
    for name in [variable for variable in os.environ if variable.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws-config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "aws-credentials"))


@pytest.fixture
def bucket(own_moe):
    with web_server(own_moe) as server:
        yield server


def open_bucket(bucket, **options):
    # Should a fault leave obstore with no keys, it asks this server for them, and not the instance.
    return open_checkpoint("s3://models/moe", storage_options={"metadata_endpoint": bucket.url, **options})


def write_profile(tmp_path, bucket, name):
    section = name if name == "default" else f"profile {name}"
    (tmp_path / "aws-config").write_text(f"[{section}]\nregion = eu-north-1\nendpoint_url = {bucket.url}\n")
    (tmp_path / "aws-credentials").write_text(
        f"[{name}]\naws_access_key_id = profile-key\naws_secret_access_key = profile-secret\n"
    )


def signers(bucket):
    """The key and region of each request since the last call."""
    scopes = [header.partition("Credential=")[2].split("/") for _, header in bucket.requests]
    bucket.requests.clear()
    return {(scope[0], scope[2]) for scope in scopes}


def test_folder_markers_are_skipped_and_every_side_file_is_exported(bucket, moe, tmp_path):
    (bucket.folder / "additional_chat_templates").mkdir()
    (bucket.folder / "additional_chat_templates" / "x.jinja").write_text("{{ x }}")
    (bucket.folder / "__init__.py").touch()
    bucket.markers = ["moe/", "moe/logs/", "moe/additional_chat_templates/", "moe/additional_chat_templates/old/"]
    checkpoint = open_bucket(bucket, endpoint=bucket.url, **KEYS)
    assert_same_weights(
        from_pretrained(checkpoint, device="cpu").state_dict(), from_pretrained(moe, device="cpu").state_dict()
    )
    exports = []
    for source, folder in ((checkpoint, tmp_path / "from-s3"), (bucket.folder, tmp_path / "from-disk")):
        export_checkpoint(source, folder, "bf16")
        exports.append({str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")})
    assert exports[0] == exports[1]
    assert exports[0]["additional_chat_templates/x.jinja"] == b"{{ x }}"


def test_a_prefix_with_only_its_marker_does_not_exist(tmp_path):
    with web_server(tmp_path) as empty:
        empty.markers = ["moe/"]
        with pytest.raises(CheckpointError, match="does not exist"):
            open_bucket(empty, endpoint=empty.url, **KEYS)


@pytest.mark.parametrize("name", ["work", "default"])
def test_a_profile_gives_the_keys_and_whatever_else_is_not_given(name, bucket, moe, tmp_path, monkeypatch):
    write_profile(tmp_path, bucket, name)
    if name != "default":
        monkeypatch.setenv("AWS_PROFILE", name)
    assert_same_weights(read_all(open_bucket(bucket, endpoint=bucket.url)), read_all(open_checkpoint(moe)))
    assert signers(bucket) == {("profile-key", "eu-north-1")}
    assert profile_options({})[0]["endpoint"] == bucket.url  # first, so that the next line cannot reach AWS
    open_bucket(bucket, aws_region="us-west-2")
    assert signers(bucket) == {("profile-key", "us-west-2")}
    open_bucket(bucket, endpoint=bucket.url, **KEYS)
    assert signers(bucket) == {("given-key", "us-east-1")}


def test_an_error_says_when_the_profile_is_not_read(bucket, tmp_path, monkeypatch):
    write_profile(tmp_path, bucket, "work")
    monkeypatch.setenv("AWS_PROFILE", "absent")
    with pytest.raises(CheckpointError, match="profile 'absent' cannot be used"):
        open_bucket(bucket, endpoint=bucket.url)
    monkeypatch.setenv("AWS_PROFILE", "work")
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(CheckpointError, match=r"AWS_PROFILE .* not read without boto3"):
        open_bucket(bucket, endpoint=bucket.url)
    assert not bucket.requests
    bucket.refusal = lambda path: (403, {})
    with pytest.raises(CheckpointError, match=r"was refused.*AWS_PROFILE is not read"):
        open_bucket(bucket, endpoint=bucket.url, **KEYS)


def load_from_s3(rank, options):
    checkpoint = open_checkpoint("s3://models/moe", group=dist.group.WORLD, storage_options=options)
    return load_shard(checkpoint, Layout(tp=4), group=dist.group.WORLD).tensors


@pytest.mark.skipif(WEED is None, reason="needs SeaweedFS; launch/seaweedfs.sh installs it")
def test_four_ranks_fetch_little_more_than_the_checkpoint_from_s3(tmp_path):
    from obstore.store import S3Store

    folder = split_in_two(write_moe(tmp_path / "moe", hidden_size=512, num_experts=16, moe_intermediate_size=256))
    with s3_server(tmp_path) as options, counting_proxy(int(options["endpoint"].rpartition(":")[2])) as (port, counts):
        store = S3Store("models", client_options={"allow_http": True}, **options)
        for path in folder.iterdir():
            store.put(f"moe/{path.name}", path)
        shards = on_ranks(4, load_from_s3, options | {"endpoint": f"http://127.0.0.1:{port}"})
        for rank, tensors in enumerate(shards):
            assert_same_weights(tensors, load_shard(folder, Layout(tp=4), rank=rank).tensors)
        ratio = sum(counts) / sum(path.stat().st_size for path in folder.iterdir())
        print(f"Fetched {ratio:.3f}x the checkpoint, HTTP headers included")
        assert 1 <= ratio <= 1.1

        with pytest.raises(CheckpointError, match="was refused") as caught:
            open_checkpoint("s3://models/moe", storage_options=options | {"secret_access_key": "a-wrong-secret"})
        assert "a-wrong-secret" not in str(caught.value)
        checkpoint = open_checkpoint("s3://models/moe", storage_options=options)
        for path in folder.glob("*.safetensors"):
            store.put(f"moe/{path.name}", path.read_bytes()[::-1])
        with pytest.raises(CheckpointError, match="has changed"):
            checkpoint.read(DOWN)
