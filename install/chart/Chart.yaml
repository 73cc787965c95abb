apiVersion: v2
name: latch
description: Kubernetes network policy with eBPF, beside the CNI plugin that a cluster already has
type: application
version: 0.1.0
appVersion: 0.1.0
home: https://github.com/latch-policy/latch
keywords: [network-policy, cni, ebpf]
