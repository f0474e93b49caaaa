set -e
<%- /* kubeadm needs a default route and CoreDNS a name server, though nothing need answer behind either. */%>
<%- with .Gateway %>
[ -n "$(ip route show default)" ] || ip route add default via <% . %>
<%- end %>
<%- with .NameServer %>

# After a reboot this runs before there is a bus to reach the resolver by, and on a node with no CoreDNS.
if [ "$1" = rebooted ]; then
  :
elif systemctl -q is-active systemd-resolved; then
  grep -q ^nameserver /run/systemd/resolve/resolv.conf ||
    resolvectl dns "$(ip -o route show default | head -n 1 | cut -d' ' -f5)" <% . %>
else
  rm -f /etc/resolv.conf
  echo 'nameserver <% . %>' > /etc/resolv.conf
fi
<%- end %>
<%- if and .First (ne .Endpoint (index .Addresses 0)) %>
ip address replace <% .Endpoint %>/32 dev lo scope host
<%- end %>
<%- if .Tunnel %>

# Port security drops packets from a pod's address, and only a network's owner may allow them.
# The small MTU leaves room for the tunnel in any cloud, some of which drop fragments.
ip link add smoke up mtu 1200 type vxlan id 1 dstport 4789
ip address add <% .TunnelAddress .Seat %>/24 dev smoke
<%- end %>

# A pod that dials a Service before kube-proxy has its rules must not leave an entry in conntrack,
# which would keep the connection from them until it times out. That costs CoreDNS half a minute.
ip rule add iif cni0 to <% .Services %> blackhole || true

# The built-in pod network gives each machine a subnet; the protocol number only marks its routes.
<%- range $seat, $address := .Addresses %><% if ne $seat $.Seat %>
<%- if $.Tunnel %>
bridge fdb append 00:00:00:00:00:00 dev smoke dst <% $address %>
<%- $address = $.TunnelAddress $seat %>
<%- end %>
ip route replace <% $.PodsOn $seat %> via <% $address %> proto 77
<%- end %><% end %>
