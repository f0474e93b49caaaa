apiVersion: kubeadm.k8s.io/<% .KubeadmAPI %>
kind: ClusterConfiguration
clusterName: smoke
kubernetesVersion: <% quote (print "v" .Kubernetes) %>
controlPlaneEndpoint: 10.0.2.15:6443
<%- with .ImageRepository %>
imageRepository: <% quote . %>
<%- end %>
networking:
  dnsDomain: cluster.local
  podSubnet: 10.244.0.0/16
  serviceSubnet: 10.96.0.0/12
<%- /* An emulated control plane loses its leases, and is slow to make RSA keys. */%>
<%- if eq .KubeadmAPI "v1beta3" %>
apiServer:
  timeoutForControlPlane: 10m
controllerManager:
  extraArgs: {leader-elect: "false"}
scheduler:
  extraArgs: {leader-elect: "false"}
<%- else %>
encryptionAlgorithm: ECDSA-P256
apiServer:
  extraEnvs: [{name: GOGC, value: "300"}]
controllerManager:
  extraArgs: [{name: leader-elect, value: "false"}]
scheduler:
  extraArgs: [{name: leader-elect, value: "false"}]
<%- end %>
---
apiVersion: kubeadm.k8s.io/<% .KubeadmAPI %>
kind: InitConfiguration
nodeRegistration:
  name: '{{ local_hostname }}'
  criSocket: unix:///var/run/containerd/containerd.sock
  imagePullPolicy: Never
  taints: []
<%- if ne .KubeadmAPI "v1beta3" %>
timeouts:
  controlPlaneComponentHealthCheck: 10m
  kubernetesAPICall: 3m
<%- end %>
