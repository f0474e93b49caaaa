# yaml-language-server: $schema=versions.schema.json
#
# The node images that nodekiln builds. `nodekiln plan` checks this file and lists them.
# Every setting: https://github.com/nodekiln/nodekiln/blob/main/docs/reference/catalog.md
schema: 1

# Settings for every image. A series overrides them, and a variant overrides its series.
defaults:
  os: debian-13 # or debian-12, ubuntu-26.04, ubuntu-24.04, ubuntu-22.04
  containerd: 2.3.7
  runc: 1.4.3
  cni: 1.9.1
  # Refuse an image with a high or critical vulnerability that this site could mend today. This needs grype.
  scan: true
  # ntp_servers: [ntp1.example.org, ntp2.example.org]
  # proxy: {http: "http://proxy.example.org:3128", no_proxy: [.example.org]}
  # kubelet: {systemReserved: {cpu: 250m, memory: 1Gi}}
  # storage: [nfs, iscsi]
  # packages: [jq]
  # ca_certificates: [certs/site-ca.pem]
  # registry_mirrors: {docker.io: ["https://mirror.example.org"]}

# A variant is a further image of each release, in the series that list it.
# variants:
#   avx2: {cpu: x86-64-v3}

# What `nodekiln prune` and the daily workflow keep of each series. What is in use always stays.
# retention: {keep: 3, eol: true}

# One image for each version and variant, named like debian-13-kube-v1.35.9.
series:
  "1.35":
    versions: [1.35.9]
    eol: 2027-02-28
  "1.36":
    versions: [1.36.6]
    eol: 2027-06-28
  "1.37":
    versions: [1.37.4]
    eol: 2027-10-28
    # variants: [default, avx2]
