#!/bin/sh
# Makes each kernel's initramfs, inside the chroot. Only /boot is kept of what this changes.
set -eu
for kernel in /boot/vmlinuz-*; do
  TMPDIR=/run update-initramfs -c -k "${kernel#/boot/vmlinuz-}"
done
