#!/bin/sh
# Makes an installed tree bootable but for its initramfs, inside the chroot. The
# arguments are the packages that came only as dependencies.
set -eu
[ $# = 0 ] || apt-mark auto "$@" >/dev/null
# The package has made up a name, which would get into the initramfs.
[ ! -e /etc/iscsi/initiatorname.iscsi ] || echo GenerateName=yes >/etc/iscsi/initiatorname.iscsi

systemctl enable systemd-networkd.service systemd-resolved.service
ln -sfn ../run/systemd/resolve/stub-resolv.conf /etc/resolv.conf
# Nodes are replaced, not upgraded; and these would hold dpkg's lock against user data.
for unit in apt-daily.timer apt-daily-upgrade.timer unattended-upgrades.service; do
  [ ! -e "/lib/systemd/system/$unit" ] || systemctl disable "$unit"
done

mkdir -p /opt/cni/bin /boot/efi /boot/grub/i386-pc
# The distribution's containerd looks in /usr/lib/cni once Magnum has replaced its configuration.
if [ ! -L /usr/lib/cni ]; then
  [ ! -d /usr/lib/cni ] || cp -a /usr/lib/cni/. /opt/cni/bin/
  rm -rf /usr/lib/cni
  ln -s /opt/cni/bin /usr/lib/cni
fi

# What grub-install does, short of writing to a device.
cd /usr/lib/grub/i386-pc
cp ./*.mod ./*.lst boot.img /boot/grub/i386-pc/
grub-mkimage -O i386-pc -p '(,gpt3)/boot/grub' -o /boot/grub/i386-pc/core.img \
  biosdisk part_gpt ext2 search normal linux boot smbios test
# Where grub-pc looks after GRUB, as on Ubuntu, an upgrade must not stop to ask for a device.
if [ -e /var/lib/dpkg/info/grub-pc.list ]; then
  printf 'grub-pc grub-pc/%s boolean true\n' cloud_style_installation install_devices_empty | debconf-set-selections
fi
