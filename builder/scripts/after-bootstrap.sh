#!/bin/sh
# Removes, inside the chroot, what mmdebstrap set up for itself, and what it
# unpacked before dpkg was there to leave it out.
set -eu
rm -f /etc/apt/sources.list /etc/apt/apt.conf.d/99mmdebstrap /etc/dpkg/dpkg.cfg.d/99mmdebstrap
rm -rf /usr/share/info/* /usr/share/locale/*/*
find /usr/share/man -name '*.gz' -delete
find /usr/share/doc -type f ! -name copyright -delete

# These profiles confine nothing: they exempt desktop programs from a limit that
# only Ubuntu's kernel has. Compiling a hundred of them would delay every first boot.
if grep -qx ID=debian /etc/os-release; then
  find /etc/apparmor.d -maxdepth 1 -type f -exec grep -q '^profile .* flags=(unconfined) {' {} \; -delete
fi
