# Sourced by the scripts that test against other libraries. Each gets an environment that shares only .venv's torch and
# shardload, so the C kernel is not rebuilt under tests that are running.

unset PYTHONDONTWRITEBYTECODE # packages are compiled when first imported, and not again in every process

# environment NAME FILE...: make .venv/NAME and call `install_packages`, unless it was made from these same files.
environment() {
  venv=$PWD/.venv/$1
  local wanted packages
  wanted=$(cat .venv/shardload.stamp tests/environment.sh "${@:2}" | cksum)
  [[ "$(cat "$venv/shardload.stamp" 2>/dev/null)" != "$wanted" ]] || return 0
  echo "Setting up $venv" >&2
  .venv/bin/python -m venv --clear "$venv"
  packages=$(cd .venv && echo lib/python*/site-packages)
  ln -s "$PWD/.venv/$packages"/{torch,torchgen,functorch,torch-*.dist-info,*shardload*} "$venv/$packages"
  printf '#!/bin/sh\nexec "%s" -m torch.distributed.run "$@"\n' "$venv/bin/python" >"$venv/bin/torchrun"
  chmod +x "$venv/bin/torchrun"
  install_packages
  echo "$wanted" >"$venv/shardload.stamp"
  echo "Ready. Its programs are in $venv/bin" >&2
}

pip_install() {
  "$venv/bin/python" -m pip install --quiet --no-compile --no-warn-conflicts --constraint constraints.txt "$@" >&2
}
