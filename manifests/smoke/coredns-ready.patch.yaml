# kubeadm applies this from 1.31 on, before there is a pod to replace. CoreDNS would be asked only every ten seconds.
spec:
  replicas: 1
  template:
    spec:
      containers:
        - name: coredns
          readinessProbe: {periodSeconds: 2}
