apiVersion: kubeadm.k8s.io/<% .KubeadmAPI %>
kind: ClusterConfiguration
clusterName: smoke
kubernetesVersion: <% quote (print "v" .Kubernetes) %>
controlPlaneEndpoint: <% .Endpoint %>:6443
<%- with .ImageRepository %>
imageRepository: <% quote . %>
<%- end %>
networking:
  dnsDomain: cluster.local
  podSubnet: <% .Pods %>
  serviceSubnet: <% .Services %>
<%- /* An emulated control plane loses its leases, misses heartbeats, and is slow to make RSA keys. */%>
<%- if ne .KubeadmAPI "v1beta3" %>
encryptionAlgorithm: ECDSA-P256
<%- end %>
apiServer:
<%- if eq .KubeadmAPI "v1beta3" %>
  timeoutForControlPlane: 10m
<%- end %>
  extraArgs: <% if .Emulated %><% flags "enable-priority-and-fairness=false" "watch-cache=false" %><% else %><% flags %><% end %>
<%- $controllers := "*,bootstrapsigner,tokencleaner" %>
<%- if and .Emulated (not .Addons) %>
<%- $controllers = "bootstrapsigner,csrapproving,csrsigning,daemonset,deployment,disruption,endpointslice,nodelifecycle,podgc,replicaset,root-ca-cert-publisher,serviceaccount" %>
<%- end %>
<%- /* These two would each make themselves RSA keys to serve with. */%>
<%- $cert := "tls-cert-file=/etc/kubernetes/pki/apiserver.crt" %>
<%- $key := "tls-private-key-file=/etc/kubernetes/pki/apiserver.key" %>
controllerManager:
  extraArgs: <% flags "leader-elect=false" "node-monitor-grace-period=5m" (print "controllers=" $controllers) $cert $key %>
scheduler:
  extraArgs: <% flags "leader-elect=false" $cert $key %>
  extraVolumes: [{name: pki, hostPath: /etc/kubernetes/pki, mountPath: /etc/kubernetes/pki, readOnly: true}]
<%- if .Emulated %>
etcd:
  local:
    extraArgs: <% flags "heartbeat-interval=500" "election-timeout=5000" "unsafe-no-fsync=true" %>
<%- end %>
---
apiVersion: kubeadm.k8s.io/<% .KubeadmAPI %>
kind: InitConfiguration
<%- with .Token %>
bootstrapTokens: [{token: <% quote . %>}]
<%- end %>
<% template "node" . %>
