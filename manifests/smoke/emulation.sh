# Every switch between processes empties QEMU's caches, so let each run for longer.
# A kernel without these settings is only slower.
echo 24000000 > /sys/kernel/debug/sched/base_slice_ns || true
echo NO_WAKEUP_PREEMPTION > /sys/kernel/debug/sched/features || true
# Go's programs collect garbage a dozen times while they start. Containers do not inherit this.
systemctl set-environment GOGC=400 || true
