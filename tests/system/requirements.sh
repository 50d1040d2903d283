#!/bin/sh
# Installs what `make test-system` needs beyond `make setup`, or names it where apt cannot.
set -eu

if [ "$(id -u)" != 0 ]; then
    echo "error: the system tests make namespaces and containers, so they need root" >&2
    echo "Run them as root, best in a throw-away virtual machine." >&2
    exit 2
fi

missing=""
need() { # PROGRAM PACKAGE
    command -v "$1" >/dev/null || missing="$missing $2"
}
need ip iproute2
need nsenter util-linux
need buildah buildah
need debootstrap debootstrap
need docker-compose docker-compose
need munged munge
need slurmctld slurmctld
need slurmd slurmd
need sbatch slurm-client
need shellcheck shellcheck

[ -n "$missing" ] || exit 0
if ! command -v apt-get >/dev/null; then
    echo "error: the system tests need these Debian packages, or their equals:$missing" >&2
    echo "Install them, then run the tests again." >&2
    exit 2
fi
apt-get update
# shellcheck disable=SC2086  # a list of words
DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $missing
