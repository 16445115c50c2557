"""What a user gives in confidence, or keeps beside a model, stays out of all that shardload shows or writes."""

import json
import logging
import multiprocessing
import os
import pickle
import tempfile
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardload
from shardload import Layout, ShardloadError, export_checkpoint, from_pretrained, load_shard, open_checkpoint
from shardload.cli.main import main
from shardload.engines.loading import Options
from shardload.storage import fetching
from tests.support.checking import read_all
from tests.support.making import copy_of, edited_json, edited_tensors
from tests.support.servers import free_ports, point_hub_at, web_server

SECRET = "hunter2hunter2"
PRIVATE = ("credentials.json", "customers.jsonl", "train.py", "README.md")
USUAL = ("tokenizer.json", "chat_template.jinja", "additional_chat_templates/tools.jinja", "LICENSE")
CODE = {
    "modeling_own.py": "from .layers_own import Layer\nfrom . import rope_own\nimport train\n",
    "layers_own.py": "",
    "rope_own.py": "",
    "tokenization_own.py": "",
}


def addresses(server, dead):
    """Addresses with a secret: some that work, some whose server is gone or lacks them, and some that are malformed."""
    host = server.url.removeprefix("http://")
    for place in (f"{host}/files", f"{host}/absent", f"{dead}/files"):
        yield f"http://user:{SECRET}@{place}"
        yield f"http://{place}?X-Amz-Signature={SECRET}"
        yield f"http://{place}/model.safetensors?who=a@b&sig={SECRET}"
    for password in (SECRET, f"se/{SECRET}", f"{SECRET}/x", f"a {SECRET}", f"a?{SECRET}", f"a#{SECRET}", f"a'{SECRET}"):
        yield f"s3://KEY:{password}@models/moe"
        yield f"http://user:{password}@{dead}/files"


def calls_with_a_secret(moe, server, dead, out):
    keys = {"endpoint": server.url, "access_key_id": "KEY", "secret_access_key": SECRET, "session_token": SECRET}

    def use(source, **options):
        checkpoint = open_checkpoint(source, **options)
        shard = load_shard(checkpoint, Layout(), packed=True)
        shardload.save_snapshot(shard, out())
        export_checkpoint(checkpoint, out(), format=checkpoint)
        return checkpoint, shard, pickle.dumps(shard), export_checkpoint(checkpoint, out(), "bf16")

    def train(source, **options):
        model = from_pretrained(source, device="cpu", **options)
        model.save_pretrained(out())
        export_checkpoint(shardload.from_tensors(model, model.config), out(), "bf16")
        return model.name_or_path, vars(model.config)

    def command(*words):
        return lambda: main(list(map(str, words)))

    for url in addresses(server, dead):
        options = keys if url.startswith("s3") else None
        yield lambda url=url, options=options: use(url, storage_options=options)
        yield lambda url=url: open_checkpoint(moe, config=url)
        yield lambda url=url: export_checkpoint(moe, url, "bf16")
        yield lambda url=url: export_checkpoint(moe, out(), url, group_size=32)
        yield lambda url=url: export_checkpoint(moe, out(), url, ignore=["lm_head"])
        yield command("inspect", moe, "--config", url)
        yield command("export", moe, out(), "--format", url)
        yield command("inspect", moe, url)
        if not options:
            yield lambda url=url: load_shard(url, Layout())
            yield lambda url=url: train(url)
            yield command("check", url, "--json")
            yield command("export", url, out(), "--like", url, "--json")
    for options in (keys, keys | {"endpoint": f"http://{dead}"}, keys | {"secret_acess_key": SECRET}, [SECRET]):
        yield lambda options=options: use("s3://models/moe", storage_options=options)
        yield lambda options=options: train("s3://models/moe", storage_options=options)
    for header in ("Authorization", "X-Api-Key", "Cookie", "Bad Header"):
        headers = {"client_options": {"default_headers": {header: f"{SECRET}\n" if header == "Cookie" else SECRET}}}
        yield lambda headers=headers: use(f"{server.url}/files", storage_options=headers)
    for token in (SECRET, f"{SECRET} \n", [SECRET]):
        for model in ("org/model", "org/absent"):
            yield lambda token=token, model=model: use(model, token=token)
            yield lambda token=token, model=model: train(model, token=token)
    for keyword in ("use_auth_token", "hf_token", "proxies", "adapter_kwargs"):
        yield lambda keyword=keyword: train(moe, **{keyword: SECRET})
    pair = f"secret_access_key={SECRET}"
    for words in (["--storage-options", pair], [f"--storage-options={pair}"], ["--token", SECRET], [f"-t{SECRET}"]):
        yield command("inspect", moe, *words)
        yield command(*words, "inspect", moe)
    yield command("inspect", moe, "--storage-option", "region=here", pair)
    yield command("inspect", moe, "--storage-option", SECRET)
    yield lambda: Options.parse({"storage_options": SECRET})
    yield lambda: Options.parse(json.dumps({"storage_option": {"secret_access_key": SECRET}}))
    yield lambda: shardload.join_group(f"tcp://{dead}", 1, 2, key=SECRET, timeout=0.2)
    yield lambda: shardload.join_group(f"tcp://user:{SECRET}@{dead}", 1, 2, timeout=0.2)
    yield lambda: shardload.join_group(f"tcp://{dead}", 1, 2, key=[SECRET], timeout=0.2)


def test_a_secret_reaches_no_error_no_log_and_no_file(moe, tmp_path, monkeypatch, caplog, capfd, recwarn):
    monkeypatch.setattr(fetching, "ATTEMPTS", 1)
    for variable in ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "SHARDLOAD_JOIN_KEY"):
        monkeypatch.setenv(variable, SECRET)
    caplog.set_level(logging.DEBUG, "shardload")
    shown, failures, dead = [], 0, f"127.0.0.1:{free_ports(1)[0]}"
    with web_server(moe) as server:
        point_hub_at(server.url, tmp_path / "cache", monkeypatch.setattr)
        for call in calls_with_a_secret(moe, server, dead, lambda: Path(tempfile.mkdtemp(dir=tmp_path))):
            try:
                shown.append(repr(call()))
            except ShardloadError as error:
                failures += 1
                shown += traceback.format_exception(error)
    assert 0 < failures < len(shown)
    shown += [*caplog.messages, *"".join(capfd.readouterr()).splitlines(), *(str(item.message) for item in recwarn)]
    assert [text[:300] for text in shown if SECRET in text] == []
    written = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {"shardload-snapshot.json", "model.safetensors"} <= {path.name for path in written}
    assert [path for path in written if SECRET in str(path) or SECRET.encode() in path.read_bytes()] == []


def test_names_from_files_do_not_drive_a_terminal(moe, tmp_path, caplog):
    folder = copy_of(moe, tmp_path / "a\x1b[2Jb")
    with edited_tensors(folder) as tensors:
        tensors["table\x1b]0;title\x07"] = torch.ones(2, 2, dtype=torch.int32)
    with edited_json(folder / "config.json") as config:
        config["quantization_config"]["wandb\x1b[31m"] = "x"
    caplog.set_level(logging.DEBUG, "shardload")
    with pytest.warns(UserWarning, match=r"\\x1b") as warned, pytest.raises(ShardloadError, match=r"\\x1b") as raised:
        open_checkpoint(folder).read("table\x1b]0;title")
    texts = [str(raised.value), *caplog.messages, *(str(warning.message) for warning in warned)]
    assert all(text.isprintable() for text in texts)


@pytest.fixture
def project(own_moe):
    """A model's files, among a project's own."""
    (own_moe / "additional_chat_templates").mkdir()
    for name in (*PRIVATE, *USUAL, *CODE):
        (own_moe / name).write_text(CODE.get(name, "{}"))
    with edited_json(own_moe / "config.json") as config:
        config["auto_map"] = {"AutoModelForCausalLM": "modeling_own.Model"}
    auto_map = {"AutoTokenizer": ["tokenization_own.Tokenizer", None]}
    (own_moe / "tokenizer_config.json").write_text(json.dumps({"auto_map": auto_map}))
    return own_moe


def side_files_in(folder):
    names = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    return names - {"config.json", "tokenizer_config.json", "model.safetensors"}


@pytest.mark.parametrize("named", ["--config FILE", "--config FOLDER", "--like", "model.safetensors", "config.json"])
def test_beside_a_file_that_was_named_only_a_models_usual_files_are_copied(project, moe, named, tmp_path):
    out, weights = tmp_path / "out", read_all(open_checkpoint(moe))
    if named.startswith("--config"):
        dcp.save(weights, checkpoint_id=tmp_path / "step")
        (project / "model.safetensors").unlink()
        config = project / "config.json" if "FILE" in named else project
        assert main(["export", str(tmp_path / "step"), str(out), "--format", "bf16", "--config", str(config)]) == 0
    elif named == "--like":
        live = shardload.from_tensors(weights, open_checkpoint(project).config | {"quantization_config": None})
        export_checkpoint(live, out, project / "model.safetensors")
    else:
        export_checkpoint(project / named, out, "bf16")
    assert side_files_in(out) == {*USUAL, *CODE}


def test_a_models_own_folder_is_copied_without_credentials(project, tmp_path):
    for name in ("hf_token.txt", "token", "server.pem", "prod.env", "id_rsa", "special_tokens_map.json"):
        (project / name).write_text("{}")
    export_checkpoint(project, tmp_path / "out", "bf16")
    assert side_files_in(tmp_path / "out") == {*USUAL, *CODE, *PRIVATE[1:], "special_tokens_map.json"}


def export_as_a_user(source, out):
    if os.geteuid() == 0:  # root enters every folder
        os.seteuid(65534)
    with pytest.raises(shardload.CheckpointError, match=r"additional_chat_templates.*Permission denied"):
        export_checkpoint(source, out, "bf16")


@pytest.mark.parametrize("mode", [0o000, 0o444])
def test_a_side_folder_that_cannot_be_entered_is_named(project, mode):
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        source = copy_of(project, top)
        export_checkpoint(source, top / "sound", "bf16")
        for path in (top, *top.rglob("*")):
            path.chmod(0o777)
        (source / "additional_chat_templates").chmod(mode)
        child = multiprocessing.get_context("fork").Process(target=export_as_a_user, args=(source, top / "out"))
        child.start()
        child.join()
        assert child.exitcode == 0
        assert not (top / "out").exists()
