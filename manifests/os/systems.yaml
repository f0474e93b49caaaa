# In every image.
packages:
  # Boot and base system
  - apparmor
  - apt
  - ca-certificates
  - dbus
  - dosfstools
  - e2fsprogs
  - fdisk
  - grub-efi-amd64-signed
  - grub-pc-bin
  - grub2-common
  - initramfs-tools
  - kmod
  - libpam-systemd
  - logrotate
  - mount
  - netbase
  - procps
  - shim-signed
  - systemd-sysv
  - systemd-timesyncd
  - tzdata
  - udev
  - zstd
  # First boot and access
  - cloud-guest-utils
  - cloud-init
  - curl
  - gdisk
  - less
  - nano
  - netplan.io
  - openssh-server
  - sudo
  # What kubeadm, the kubelet and kube-proxy call
  - conntrack
  - ethtool
  - iproute2
  - iptables
  - libseccomp2
  - nftables
  - socat

# A package that the catalog asks for takes the place of ours that does the same job.
roles:
  - [linux-image-*]
  - [systemd-timesyncd, chrony, ntpsec, openntpd]

systems:
  - name: debian-12
    distro: debian
    release: "12"
    codename: bookworm
    user: debian
    keyring: &debian-keyring {path: /usr/share/keyrings/debian-archive-keyring.gpg, package: debian-archive-keyring}
    archives:
      - {name: debian, label: Debian, url: "http://ftp.debian.org/debian", suites: [bookworm, bookworm-updates], components: [main]}
      - {name: debian-security, label: Debian-Security, url: "http://security.debian.org/debian-security", suites: [bookworm-security], components: [main]}
    # This release's cloud kernel has no SATA driver, so on q35 it would not see a config drive.
    packages: [grub-cloud-amd64, linux-image-amd64, systemd-resolved, usr-is-merged]
    components: &components {containerd: containerd, runc: runc, cni: containernetworking-plugins}
    efi: &debian-efi
      shim: [/usr/lib/shim/shimx64.efi.signed]
      grub: /usr/lib/grub/x86_64-efi-signed/grubx64.efi.signed

  - name: debian-13
    distro: debian
    release: "13"
    codename: trixie
    user: debian
    keyring: *debian-keyring
    archives:
      - {name: debian, label: Debian, url: "http://ftp.debian.org/debian", suites: [trixie, trixie-updates], components: [main]}
      - {name: debian-security, label: Debian-Security, url: "http://security.debian.org/debian-security", suites: [trixie-security], components: [main]}
    packages: [grub-cloud-amd64, linux-image-cloud-amd64, linux-sysctl-defaults, login, systemd-resolved]
    components: *components
    efi: *debian-efi

  - name: ubuntu-22.04
    distro: ubuntu
    release: "22.04"
    codename: jammy
    user: ubuntu
    keyring: &ubuntu-keyring {path: /usr/share/keyrings/ubuntu-archive-keyring.gpg, package: ubuntu-keyring}
    archives:
      - {name: ubuntu, label: Ubuntu, url: "http://archive.ubuntu.com/ubuntu", suites: [jammy, jammy-updates, jammy-security], components: [main, universe]}
    # cloud-init writes apt's sources for the release that lsb_release names, but does not depend on it.
    # Here systemd-resolved is still part of systemd.
    packages: [grub-pc, linux-image-virtual, lsb-release]
    # The virtual kernel goes without linux-modules-extra, whose name changes with each update.
    full_kernel: linux-image-generic
    components: *components
    efi: &ubuntu-efi
      shim: [/usr/lib/shim/shimx64.efi.signed.latest, /usr/lib/shim/shimx64.efi.signed]
      grub: /usr/lib/grub/x86_64-efi-signed/grubx64.efi.signed

  - name: ubuntu-24.04
    distro: ubuntu
    release: "24.04"
    codename: noble
    user: ubuntu
    keyring: *ubuntu-keyring
    archives:
      - {name: ubuntu, label: Ubuntu, url: "http://archive.ubuntu.com/ubuntu", suites: [noble, noble-updates, noble-security], components: [main, universe]}
    packages: [grub-pc, linux-image-virtual, lsb-release, systemd-resolved]
    full_kernel: linux-image-generic
    components: *components
    efi: *ubuntu-efi

  - name: ubuntu-26.04
    distro: ubuntu
    release: "26.04"
    codename: resolute
    user: ubuntu
    keyring: *ubuntu-keyring
    archives:
      - {name: ubuntu, label: Ubuntu, url: "http://archive.ubuntu.com/ubuntu", suites: [resolute, resolute-updates, resolute-security], components: [main, universe]}
    # Ubuntu's own images now have dracut, chrony and sudo-rs, but it still has ours. Each kernel has all modules.
    # login is named as for Debian 13, where it is no longer essential.
    packages: [grub-pc, linux-image-virtual, login, lsb-release, systemd-resolved]
    components: *components
    efi: *ubuntu-efi
