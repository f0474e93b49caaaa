# Every switch between processes empties QEMU's caches, so let each run for longer.
# A kernel without these settings is only slower.
echo 24000000 > /sys/kernel/debug/sched/base_slice_ns || true
echo NO_WAKEUP_PREEMPTION > /sys/kernel/debug/sched/features || true
# Go's programs collect garbage a dozen times while they start. Containers do not inherit this.
systemctl set-environment GOGC=400 || true
<%- if .CollectsStats %>
# containerd would ask every container for its use of CPU each second, which is a quarter of an idle node's work.
# A drop-in may not be newer than the configuration, and Magnum's is of version 2. A site's own period stays.
if grep -Eq '^version *= *[2-9]' /etc/containerd/config.toml && ! grep -rq stats_collect_period /etc/containerd; then
  printf '%s\n' 'version = 2' '[plugins."io.containerd.cri.v1.runtime"]' 'stats_collect_period = "1m"' \
    > /etc/containerd/conf.d/smoke.toml || true
fi
<%- end %>
