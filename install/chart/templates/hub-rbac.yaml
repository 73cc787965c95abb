{{- if include "latch.hubEnabled" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: latch-hub
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "latch.labels" . | nindent 4 }}
  {{- if include "latch.taints" . }}
  annotations:
    helm.sh/resource-policy: keep
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: latch-hub
  labels:
    {{- include "latch.labels" . | nindent 4 }}
rules:
  {{- include "latch.readRules" . | nindent 2 }}
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [latch-policy.github.io]
    resources: [policystatuses, trafficreports]
    verbs: [get, list, watch, create, update, delete]
  # The condition Enforced.
  - apiGroups: [latch-policy.github.io]
    resources: [latchnetworkpolicies/status]
    verbs: [patch]
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies/status, adminnetworkpolicies/status, baselineadminnetworkpolicies/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: latch-hub
  labels:
    {{- include "latch.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: latch-hub}
subjects:
  - {kind: ServiceAccount, name: latch-hub, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: latch-hub
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "latch.labels" . | nindent 4 }}
rules:
  # Its certificates, its election, and the owner of both.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [latch-hub]
    verbs: [get, create, patch, update]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [latch-hub]
    verbs: [get, create, update]
  - apiGroups: [""]
    resources: [serviceaccounts]
    resourceNames: [latch-hub]
    verbs: [get]
  # Which nodes should have a daemon, and before Kubernetes 1.30 the node of a token's pod.
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [latch]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: latch-hub
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "latch.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: latch-hub}
subjects:
  - {kind: ServiceAccount, name: latch-hub, namespace: {{ quote .Release.Namespace }}}
---
# The daemons' rights to verify the hub, and to take turns without it.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: latch
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "latch.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [latch-hub]
    verbs: [get]
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [latch]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: latch
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "latch.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: latch}
subjects:
  - {kind: ServiceAccount, name: latch, namespace: {{ quote .Release.Namespace }}}
---
# The edit and admin roles include view, and gain nothing more.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: latch-reports-view
  labels:
    {{- include "latch.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [latch-policy.github.io]
    resources: [policystatuses, trafficreports]
    verbs: [get, list, watch]
{{- end }}
