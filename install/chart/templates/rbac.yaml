apiVersion: v1
kind: ServiceAccount
metadata:
  name: latch
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "latch.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: latch
  labels:
    {{- include "latch.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods, namespaces]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies]
    verbs: [list, watch]
  # To report that these are not enforced.
  - apiGroups: [policy.networking.k8s.io]
    resources: [adminnetworkpolicies, baselineadminnetworkpolicies]
    verbs: [list]
  # To report a pod's state, and policies or labels that are not enforced as written.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # The pod condition, the start-up taint and the node's addresses. The admission policy narrows each.
  {{- $nodes := or .Values.startupTaint.enabled (ne (toString .Values.latchd.reportAddresses) "false") }}
  - apiGroups: [""]
    resources: [pods/status{{ if $nodes }}, nodes{{ end }}]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: latch
  labels:
    {{- include "latch.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: latch}
subjects:
  - {kind: ServiceAccount, name: latch, namespace: {{ quote .Release.Namespace }}}
