"""Running commands as users do, in this environment."""

import os
import subprocess
import sys

from tests.support.making import ROOT

ENVIRONMENT = {"VIRTUAL_ENV": sys.prefix, "PATH": f"{sys.prefix}/bin:{os.environ['PATH']}"}
TORCHRUN = ("torchrun", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")


def run(*command, cwd=ROOT):
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=600, cwd=cwd, env=os.environ | ENVIRONMENT
    )


def output_of(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout
