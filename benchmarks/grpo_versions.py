"""examples/grpo.py through a bucket: the bytes of each step, and a second server that starts halfway.

    .venv/vllm/bin/python benchmarks/grpo_versions.py [--steps 50]

It needs vLLM, TRL and SeaweedFS, which tests/engines/vllm/setup.sh and launch/seaweedfs.sh install.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.error import URLError
from urllib.request import ProxyHandler, Request, build_opener

from grpo_curves import MODEL, served, trained
from measuring import table

import shardload
from shardload.stores.store import manifests_of, place_of, versions_in

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.servers import s3_server

STORE = "s3://models/grpo"
STEPS_IN_A_ROW = 10


def ask(url: str, **body: object) -> Any:
    request = Request(url, json.dumps(body).encode() if body else None, {"Content-Type": "application/json"})
    return json.load(build_opener(ProxyHandler({})).open(request))


def follow(url: str) -> tuple[int, float]:
    """Have a server go to the newest version, once it is up. Return that version, and the seconds."""
    while True:
        with suppress(URLError):
            ask(f"{url}/weight_info")
            break
        time.sleep(1)
    started = time.perf_counter()
    ask(f"{url}/update_weights", update_info={"store": STORE})
    return int(ask(f"{url}/weight_info")["weight_version"]), time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    steps = parser.parse_args().steps

    with tempfile.TemporaryDirectory() as folder, s3_server(Path(folder)) as options, ThreadPoolExecutor() as pool:
        os.environ.update({f"AWS_{name.upper()}": value for name, value in options.items()})
        int4, place = Path(folder, "int4"), place_of(STORE, options)
        shardload.export_checkpoint(MODEL, int4, "w4a16", group_size=32)
        with served(int4) as first:
            training = pool.submit(trained, MODEL, first, steps, 0, "--store", STORE, "--like", str(int4))
            while len(versions_in(place)) < steps // 2 and not training.done():
                time.sleep(0.5)
            with served(int4) as late:
                print("The late server reached version {} in {:.1f} s.".format(*follow(late)))
                logged = training.result()
                print("It then reached version {} in {:.1f} s.".format(*follow(late)))
                checksums = [ask(f"{url}/weight_checker", action="checksum") for url in (first, late)]
        print(f"The two servers' checksums are {'equal' if checksums[0] == checksums[1] else 'NOT equal'}.")
        whole, *deltas = manifests_of(place, versions_in(place))

    print(f"Version 1 has {whole.whole_bytes / 1e6:.1f} MB. Each later one, in kB:")
    print(*(round(manifest.delta_bytes / 1e3) for manifest in deltas), end="\n\n")
    rows = []
    for start in range(0, steps, STEPS_IN_A_ROW):
        sizes = [manifest.delta_bytes / 1e3 for manifest in deltas[start : start + STEPS_IN_A_ROW]]
        reward = fmean(entry["reward"] for entry in logged[start : start + STEPS_IN_A_ROW])
        rows.append(
            [f"{start + 1} to {start + STEPS_IN_A_ROW}", f"{fmean(sizes):.0f}", f"{max(sizes):.0f}", f"{reward:.2f}"]
        )
    print(table(["Steps", "Mean kB", "Most kB", "Reward"], rows))


if __name__ == "__main__":
    main()
