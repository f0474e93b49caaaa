#!/bin/sh
# Runs a command with the tree's dpkg database in memory: dpkg syncs it to disk
# thousands of times, whatever it is told.
set -eu
database=root/var/lib/dpkg
mkdir -p $database
mount -t tmpfs -o mode=755 tmpfs $database
"$@"
cp -a $database dpkg
umount $database
rmdir $database
mv dpkg $database
