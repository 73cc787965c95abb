default: &default
  cniConf: /etc/cni/net.d
  cniBin: /opt/cni/bin
kind: *default
rke2: *default
k3s:
  cniConf: /var/lib/rancher/k3s/agent/etc/cni/net.d
  cniBin: /var/lib/rancher/k3s/data/cni
eks:
  <<: *default
  # Amazon Linux 2 runs Linux 5.10.
  capabilities: [SYS_RESOURCE]
  # AWS manages the networking of these nodes.
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate, auto]}
