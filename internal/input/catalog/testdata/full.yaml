# Every setting, and every way of merging.
schema: 1
defaults:
  os: debian-12
  builder: nodekiln
  packer: {template: packer/node.pkr.hcl}
  containerd: v2.3.2
  runc: distro
  drivers: [capo, magnum-cluster-api]
  base: {url: "https://example.org/disk.qcow2", digest: aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa}
  packages: [jq, nfs-common]
  apt_repositories:
    - {name: site, url: "https://apt.example.org/old", suite: stable, components: main, key: keys/site.asc}
  ca_certificates: certs/ca.pem
  files:
    - {path: /etc/motd, content: "hello\n"}
    - {path: /etc//empty, content: ""}
  hooks: [hooks/first.sh]
  images:
    - busybox:1.37
    - {x86-64-v1: "kubeovn/kube-ovn:v1.14.0-no-avx512", x86-64-v4: "kubeovn/kube-ovn:v1.14.0"}
    - {x86-64-v3: "quay.io/site/fast:1"}
  registry_mirrors: {docker.io: "https://a.example.org/", _default: ["http://b.example.org:5000"]}
  kernel_args: ["console=ttyS0,115200", quiet]
  sysctls: {vm.max_map_count: 262144, vm.swappiness: 1}
  modules: [nvme_tcp]
  ntp_servers: [ntp1.example.org, "2001:db8::1"]
  proxy: {http: "http://proxy.example.org:3128/", no_proxy: [".example.org,192.0.2.0/24"]}
  kubelet: {systemReserved: {cpu: 500m, memory: 1Gi}, maxPods: 200}
  storage: [nfs]
  smoke_checks: [{name: motd, run: test -s /etc/motd}]
  scan: false
  omit_properties: [hypervisor_type]
  properties: {hw_qemu_guest_agent: true, release: 1.30}
  tags: [site]
variants:
  gardener:
    containerd: 1.7.30
    cni: 1.8.0
    crictl: 1.34.1
    drivers: capo
    smoke: []
    smoke_kubelet_args: [--node-ip=0.0.0.0]
    cpu_allow: [/opt/vendor/*]
    addons:
      - {name: cilium, chart: cilium, repository: "https://helm.example.org/", version: 1.18.4, values: cilium.yaml}
      - {name: site, manifest: addons, namespace: site}
    base: none
    packages: [jq=1.7.1-6, open-iscsi]
    apt_repositories:
      - {name: site, url: "https://apt.example.org/new/", suite: ./, key: /etc/site.gpg}
    files:
      - {path: /etc/motd, source: ../motd, mode: 0600, owner: "1000:100"}
    hooks:
      - hooks/first.sh
      - {name: second, run: echo "$NODEKILN_IMAGE"}
    images: [docker.io/library/busybox:1.37]
    image_repository: registry.example.org/k8s/
    registry_mirrors: {docker.io: "https://c.example.org"}
    sysctls: {vm.swappiness: 10}
    datasources: [NoCloud, None]
    disk_size: 20G
    format: raw
    compression: zstd
    tags: [gardener, site]
  avx2: {cpu: x86-64-v3, smoke_runners: [qemu, nova]}
series:
  "1.35":
    versions: [1.35.10, 1.35.9]
    variants: [gardener, default, avx2]
    eol: 2027-02-28
    os: ubuntu-24.04
    containerd: 2.2.1
    packages: [nfs-common, htop]
  "1.34":
    versions: 1.34.3
    hold: true
