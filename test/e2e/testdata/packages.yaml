# Every set of OS packages that a test locks. Set-up records these from the
# archive, so that the tests themselves contact no public host.
schema: 1
defaults: {os: debian-13, containerd: 2.3.2, runc: 1.4.1, cni: 1.3.0}
variants:
  site: {packages: [jq, chrony, open-iscsi]}
  storage: {storage: [nfs, iscsi, multipath, nvme, lvm]}
  bookworm-storage: {os: debian-12, runc: distro, packages: [chrony], storage: [nfs, iscsi, multipath, nvme, lvm]}
  distro: {containerd: distro, runc: distro, cni: distro}
  bookworm: {os: debian-12, runc: distro}
series:
  "1.34":
    versions: [1.34.3]
    variants: [default, site, storage, bookworm-storage, distro, bookworm]
