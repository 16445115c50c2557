#!/usr/bin/env bash
# Set up and run the tests. Arguments go to pytest: -m '' adds the slow tests, as CI does.
set -euo pipefail
cd "$(dirname "$0")/.."
launch/setup.sh
unset PYTHONDONTWRITEBYTECODE # the tests start hundreds of processes, and each would compile what it imports
exec .venv/bin/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal -m "not slow" "$@"
