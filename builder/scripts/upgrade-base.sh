#!/bin/sh
# Installs the locked packages into a base disk's tree, inside the chroot.
set -eu
# These describe the network that the base was built on, perhaps with its password.
rm -f /etc/apt/apt.conf.d/90proxy /etc/systemd/system/containerd.service.d/http-proxy.conf /etc/netplan/01-netcfg.yaml
# With these in place, GRUB's packages would look for a boot device.
rm -f /boot/grub/grub.cfg /boot/grub/i386-pc/core.img /boot/grub/x86_64-efi/core.efi /etc/grub.d/enable_cloud
echo 'grub-pc grub-pc/cloud_style_installation boolean false' | debconf-set-selections
set -- /run/nodekiln/debs/*.deb
[ ! -e "$1" ] || apt-get install --yes --no-remove --no-install-recommends --allow-downgrades \
  -o Dir::Etc::SourceList=/dev/null -o Dir::Etc::SourceParts=/dev/null -o APT::Sandbox::User=root \
  -o Dpkg::Use-Pty=0 -o Dpkg::Options::=--force-confold -o Dpkg::Options::=--force-unsafe-io "$@"
update-ca-certificates
