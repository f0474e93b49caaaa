ntp_servers: [ntp.example.org, 192.0.2.123]
# The proxy is on the guest's own loopback, where the check "proxy" below plays it.
proxy: {http: "http://127.0.0.1:3128", no_proxy: [.example.org]}
storage: [nfs, iscsi, multipath, nvme, lvm]
kubelet:
  autoReserve: true
  kubeReserved: {cpu: 250m, memory: 256Mi, ephemeral-storage: 1Gi, pid: 1000}
  evictionHard: {memory.available: 200Mi}
  maxPods: 200
  podPidsLimit: 4096
  imageGCHighThresholdPercent: 75
  imageGCLowThresholdPercent: 70
  containerLogMaxSize: 20Mi
  containerLogMaxFiles: 3
  serializeImagePulls: false
  maxParallelImagePulls: 4
  shutdownGracePeriod: 60s
  shutdownGracePeriodCriticalPods: 20s
  cpuManagerPolicy: static
  topologyManagerPolicy: best-effort
  seccompDefault: false
  allowedUnsafeSysctls: [net.core.somaxconn, kernel.msg*]
  featureGates: {AllAlpha: false}
smoke_checks:
  - name: proxy
    run: |
      perl -MIO::Socket::INET -e '$s = IO::Socket::INET->new(LocalAddr => "127.0.0.1:3128", Listen => 1) or die;
        open F, ">listens"; $c = $s->accept; print scalar <$c>' >asked &
      until [ -e listens ]; do sleep 1; done
      crictl pull registry.example.net/app:1 2>/dev/null || wait
      grep 'CONNECT registry.example.net:443' asked
  - name: thin-volume
    run: |
      vgcreate site /dev/disk/openstack/by-tag/volume
      lvcreate --size 100M --thin site/pool --virtualsize 1G --name data
      test -b /dev/site/data
  - name: thresholds
    run: |
      kubectl get --raw "/api/v1/nodes/$(hostname)/proxy/configz" | grep -o '"evictionHard":[^}]*"nodefs.available":"10%"'
  - name: initiator
    run: |
      grep ^InitiatorName=iqn /etc/iscsi/initiatorname.iscsi
      test "$(nvme show-hostnqn)" = "nqn.2014-08.org.nvmexpress:uuid:$(cat /etc/nvme/hostid)"
