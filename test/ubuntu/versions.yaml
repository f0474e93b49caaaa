# What .github/workflows/ubuntu.yml builds and boots. It is locked afresh on each run.
schema: 1

variants:
  jammy: {os: ubuntu-22.04}
  noble: {os: ubuntu-24.04}
  resolute: {os: ubuntu-26.04}
  # The settings whose packages, modules and services differ between releases.
  jammy-site: &site
    os: ubuntu-22.04
    packages: [chrony]
    ntp_servers: [192.0.2.123]
    storage: [nfs, iscsi, multipath, nvme, lvm]
    kubelet: {autoReserve: true}
  noble-site: {<<: *site, os: ubuntu-24.04}
  resolute-site: {<<: *site, os: ubuntu-26.04}

series:
  "1.35":
    versions: [1.35.9]
    variants: [jammy, noble, resolute, jammy-site, noble-site, resolute-site]
