#!/bin/sh
# Makes each kernel's initramfs, inside the chroot. Only /boot is kept of what this changes.
set -eu
for kernel in /boot/vmlinuz-*; do
  # It starts thousands of programs, each of which would load the locale.
  LC_ALL=C TMPDIR=/run update-initramfs -c -k "${kernel#/boot/vmlinuz-}"
done
