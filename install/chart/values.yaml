image:
  # The name that `make image` gives its archive. Set your own after a push.
  repository: localhost/latch
  # Empty means the chart's appVersion.
  tag: ""
  # sha256:... pins the image, whatever the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# k3s, rke2, kind or eks sets that distribution's paths and placement.
preset: ""

# Directories on the nodes.
paths:
  # Empty means the preset's, else /etc/cni/net.d and /opt/cni/bin.
  cniConf: ""
  cniBin: ""
  cniCache: /var/lib/cni
  run: /run/latch
  # Where a bpffs is, or is to be, mounted. Pins go in its directory "latch".
  bpffs: /sys/fs/bpf
  # Where the runtime keeps sandboxes' network namespaces.
  netns: [/var/run/netns]

preflight:
  # Install nothing but a DaemonSet whose logs say whether each node can be enforced.
  only: false

chain:
  # Also list the plugin in libcni's drop-in directory.
  dropIn: true

# An address of the API server that works without kube-proxy.
# Empty means the kubernetes Service.
apiServer:
  host: ""
  port: 6443

# Flags of latchd. An empty or zero value means latchd's default.
latchd:
  logLevel: info
  # Record what policy would deny, and deny nothing.
  audit: false
  # drop or reject what policy denies, in a namespace without the label latch-deny.
  denyAction: ""
  # Namespaces whose pods may send from addresses that are not theirs.
  routingNamespaces: []
  # Multus networks, as NAMESPACE/NAME, that isolated pods may have. Nothing is enforced there.
  networksOutsidePolicy: []
  # List a node's further addresses on its Node, so that other nodes' Deny rules cover them.
  reportAddresses: true
  tcHook: ""
  verdictHook: ""
  # The one bit of the packet mark that Latch uses before Linux 6.4, such as "0x40".
  packetMark: ""
  maxFlows: 0
  maxFlowsPerPod: 0
  maxPendingFlows: 0
  maxAddresses: 0
  maxRows: 0
  eventRate: 0
  checkInterval: ""
  sweepInterval: ""
  # Durations by state: handshake, established, halfClosed, closed, reset, datagram, stream, other.
  timeouts: {}
  extraArgs: []

# Watches the cluster once for all daemons, and writes PolicyStatuses and TrafficReports.
hub:
  enabled: true
  # Two serve 1,000 nodes. Add one for each further 1,000. Each needs a node of its own.
  replicas: 2
  # Host ports: one that every node must reach, and one for /metrics and the probes.
  port: 9848
  metricsPort: 9849
  # Allow 1 core for each 1,000 daemons of a replica, and 4 KiB of memory for each pod in the cluster.
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  # These add to the daemons' nodeSelector and to their tolerations that name a key, and replace their affinity.
  nodeSelector: {}
  tolerations: []
  affinity: {}
  extraArgs: []

# What the teams who own the pods are told of their traffic.
traffic:
  # An Event on a pod whose policy denies a connection.
  events: true
  # How long a TrafficReport keeps a connection, and its size limit.
  retention: 720h
  maxBytes: 16000
  # What both tell of a peer in another namespace: workload, namespace or nothing.
  peers: workload

# Flow records as JSON lines, for a log collector.
flowLog:
  # Empty turns it off, and "-" writes to latchd's container log. Otherwise it is a file on
  # each node, such as /var/log/latch/flows.jsonl, whose directory is created and mounted.
  # A file under one of extraVolumeMounts goes to that volume instead.
  path: ""
  # Any of allow, deny, cut and audit. Empty means all.
  verdicts: []
  # The size at which the file is renamed to PATH.1, so allow for twice this. 0 means never.
  maxBytes: 104857600

dns:
  # Addresses or CIDRs of the resolvers whose answers count for domain-name rules.
  # Empty means the kube-dns pods.
  trustedResolvers: []

# The host port of /metrics and of the probes.
metrics:
  port: 9847
  # Listen on every address of the node, not only on 127.0.0.1.
  expose: false

monitoring:
  # Objects for the Prometheus Operator. The PodMonitor needs metrics.expose.
  podMonitor: false
  alerts: false
  # A ConfigMap that Grafana's sidecar loads.
  dashboard: false
  # Labels by which your Prometheus or Grafana selects these objects.
  labels: {}

security:
  # Run latchd and the removal privileged, rather than with named capabilities.
  privileged: false
  # Share the node's processes, for runtimes that name a sandbox by its process, such as
  # cri-dockerd, and to mount a bpffs on a node that has none.
  hostPID: true
  # More capabilities for latchd. Linux 5.10 needs SYS_RESOURCE, which Helm adds if it sees such a node.
  extraCapabilities: []

startupTaint:
  # Keep pods off a node while Latch is not ready there. Without the hub, Latch only removes a
  # taint that you set. With this and latchd.reportAddresses off, it has no right to patch nodes.
  enabled: true
  # Put the taint back on a node where Latch's pod has not been ready for this long,
  after: 2m
  # but on no more than this share of the nodes. 0 taints only new nodes.
  maxPercent: 10

admissionPolicy:
  # Limit each daemon's writes to its own node, and the hub's to its taint. Needs Kubernetes 1.30.
  enabled: true
  # Also refuse pods that ask Multus for an unlisted default network, and changes to a pod's networks.
  podNetworks: true
  # Also taint a node as it registers, if the cluster serves MutatingAdmissionPolicy.
  newNodes: true

latchNetworkPolicy:
  # Install the CRD. It stays after an uninstall, and so do your policies.
  installCRD: true

clusterNetworkPolicy:
  # Install the CRD, which needs Kubernetes 1.31. It stays after an uninstall, and so do your policies.
  installCRD: false

uninstall:
  # How long to wait for every node to be clean. Keep it below Helm's --timeout.
  timeout: 4m
  # Leave the plugin binary, for a meta-plugin that caches its own copy of the chain.
  keepBinary: false

# Kernel maps count towards latchd's memory, so allow for the table sizes in any limit.
resources:
  latchd:
    requests: {cpu: 50m, memory: 128Mi}
  installer:
    requests: {cpu: 5m, memory: 24Mi}
    limits: {memory: 256Mi}

priorityClassName: system-node-critical
# A rollout moves on once a node's new pod has been ready for this long, so a crash soon after a start stops it.
minReadySeconds: 10
updateStrategy:
  type: RollingUpdate
  rollingUpdate:
    maxUnavailable: 1
nodeSelector:
  kubernetes.io/os: linux
# Empty means the preset's, if it has one.
nodeAffinity: {}
tolerations:
  - operator: Exists
podAnnotations: {}
podLabels: {}
# More volumes for the pod, and mounts for its latchd container.
extraVolumes: []
extraVolumeMounts: []
