#!/usr/bin/env bash
# Unpack Debian's Slurm, which the tests start on their own hosts, into .venv.
# Nothing is installed in the system, so no daemon starts and no config is written.
set -euo pipefail
cd "$(dirname "$0")/.."
[[ ! -d .venv/slurm ]] || exit 0
command -v apt-get >/dev/null || {
  echo "Unpacking Slurm needs apt-get, as on Debian or Ubuntu." >&2
  exit 1
}

mkdir -p .venv
work=$(mktemp --directory "$PWD/.venv/slurm.XXXXXX")
trap 'rm -rf "$work"' EXIT
mkdir -p "$work"/{lists,archives}/partial "$work/root"
apt=(apt-get -qq -o Debug::NoLocking=1 -o APT::Sandbox::User="$(id -un)")
apt+=(-o Dir::State::Lists="$work/lists" -o Dir::Cache="$work" -o Dir::Cache::Archives="$work/archives")
"${apt[@]}" update >&2
# This also fetches the libraries that the machine lacks.
"${apt[@]}" install --download-only --reinstall --no-install-recommends \
  slurmctld slurmd slurm-client slurm-wlm-basic-plugins >&2
for package in "$work"/archives/*.deb; do
  dpkg-deb --extract "$package" "$work/root"
done
# Installing would give the daemons these names, and Slurm's code depends on them.
for daemon in "$work"/root/usr/sbin/*-wlm; do
  mv "$daemon" "${daemon%-wlm}"
done
mv --no-target-directory "$work/root" .venv/slurm
