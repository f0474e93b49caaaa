#!/bin/bash
# build.sh ARCHIVE_URL GIB PACKAGES: runs diskimage-builder, and writes the size of its image to ./size.
# It needs root and a mount namespace of its own, and stops early if its input ends.
set -euo pipefail
archive=$1 work=$PWD/work
export PATH=/usr/sbin:/usr/bin:/sbin:/bin

# Mounts end with the namespace, but a loop device would stay.
trap 'jobs -pr | xargs -r kill -KILL || true; wait
  find "$work" -maxdepth 2 -name "*.raw" -exec losetup --noheadings --output NAME --associated {} \; |
    xargs -r losetup --detach' EXIT
trap 'exit 1' HUP INT TERM

# The peer works in memory by default too. On a tmpfs of ours, none of root's files outlive the run.
mkdir "$work"
mount -t tmpfs -o size=75% tmpfs "$work"
cp -r elements "$work"
chmod +x "$work"/elements/node/*.d/*

cat <&0 >/dev/null &
env -i PATH="$PATH" HOME="$work" USER=root LC_ALL=C.UTF-8 TMP_DIR="$work" DIB_NO_TMPFS=1 \
  ELEMENTS_PATH="$work/elements" NODE_INPUTS="$PWD/inputs" \
  DIB_RELEASE=bookworm DIB_DISTRIBUTION_MIRROR="$archive/debian" \
  DIB_APT_SOURCES_CONF="default:deb $archive/debian bookworm main
updates:deb $archive/debian bookworm-updates main
security:deb $archive/debian-security bookworm-security main" \
  unshare --pid --mount-proc --kill-child \
  disk-image-create --image-size "$2" -t qcow2 -o "$work/image" -p "$3" debian-minimal node >"$work/log" 2>&1 &
wait -n || {
  status=$?
  # Its clean-up says much after the cause.
  sed '/trap_cleanup\|| Unmount /,$d' "$work/log" | tail
  exit "$status"
}
stat --format=%s "$work/image.qcow2" >size
