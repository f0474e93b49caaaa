# The catalog's kinds of storage. Each may have files of its own, in node/NAME.
# Modules load at boot, since a driver's container seldom can load them itself.
- name: nfs
  packages: [nfs-common]
  modules: [nfs, nfsv3, nfsv4]
  programs: [mount.nfs, mount.nfs4]

- name: iscsi
  packages: [open-iscsi]
  modules: [iscsi_tcp]
  # The package would start it on demand. But it names the initiator, and drivers read that name first.
  units: [iscsid.service]
  programs: [iscsiadm]
  identity: [/etc/iscsi/initiatorname.iscsi]

- name: multipath
  packages: [multipath-tools]
  modules: [dm_multipath, dm_round_robin, dm_service_time]
  units: [multipathd.service]
  programs: [multipath]

- name: nvme
  packages: [nvme-cli]
  modules: [nvme_tcp]
  full_kernel: true
  units: [nodekiln-nvme-identity.service]
  programs: [nvme]
  identity: [/etc/nvme/hostid, /etc/nvme/hostnqn]

- name: lvm
  packages: [lvm2, thin-provisioning-tools]
  modules: [dm_snapshot, dm_thin_pool]
  programs: [lvm, thin_check]
