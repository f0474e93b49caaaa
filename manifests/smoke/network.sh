# QEMU's closed network offers no route and no name server. kubeadm needs the one
# and CoreDNS the other, though nothing answers behind either.
set -e
ip route replace default via 10.0.2.2
if systemctl -q is-active systemd-resolved; then
  resolvectl dns "$(ip -o route show default | cut -d' ' -f5)" 10.0.2.3
else
  rm -f /etc/resolv.conf
  echo 'nameserver 10.0.2.3' > /etc/resolv.conf
fi
