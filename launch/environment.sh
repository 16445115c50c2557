# What the launchers share: the active environment, or else the one that setup.sh installed.
[[ -n "${VIRTUAL_ENV:-}" ]] || PATH="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)/.venv/bin:$PATH"
# shardload shares out the cores itself. Setting this only spares torchrun's notice about it.
export OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}"
