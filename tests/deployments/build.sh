#!/usr/bin/env bash
# Builds what `make deploy-test` runs, in the folder $1. It needs no image registry: the two images
# that the deployments start from are stood in for by Debian 13, whose Python and PostgreSQL have
# the same versions.
set -euo pipefail
cache=$(realpath "$1")
cd "$(dirname "$0")"

podman=(podman --root "$cache/store" --runroot /run/slotwise-deploy --tmpdir /run/slotwise-deploy/tmp
    --storage-driver overlay --cgroup-manager cgroupfs --events-backend none --runtime runc)
# Builds trust the authorities that this machine does, in case its packages come through a proxy.
trusted=/etc/ssl/certs/ca-certificates.crt
build=("${podman[@]}" build --isolation chroot --network host --pull-never --layers
    --volume "$trusted:$trusted:ro")

if ! "${podman[@]}" image exists python:3.13-slim; then
    [[ -x $cache/base/usr/bin/python && ! -e $cache/base/debootstrap ]] ||
        debootstrap --variant=minbase --include=python3,python3-venv,python-is-python3,ca-certificates \
            trixie "$cache/base"
    tar --directory "$cache/base" --create --exclude '*.deb' --exclude './var/lib/apt/lists/*' . |
        "${podman[@]}" import --change 'ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin' \
            - docker.io/library/python:3.13-slim
    rm -r "$cache/base"
fi

"${build[@]}" --tag docker.io/library/postgres:17 --target postgres . &
postgres=$!
"${build[@]}" --tag slotwise ../..
wait "$postgres"
"${build[@]}" --tag machine --target machine .
