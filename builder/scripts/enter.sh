#!/bin/sh
# Runs a command in fresh namespaces with the work folder at /tmp. The fixed
# path keeps the host's out of the image, and a private parent out of the way.
set -eu
umask 022
mount --no-canonicalize --bind . /tmp
cd /tmp
hostname localhost
"$@"
