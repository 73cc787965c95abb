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
  {{- include "latch.readRules" . | nindent 2 }}
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
  # To report denials, a pod's state, and policies or labels that are not enforced as written.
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
---
# Helm keeps this role and its binding at a rollback, when the daemons that are not yet
# replaced can start no pod without reading these policies. An uninstall's hook removes both.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: latch-policies
  labels:
    {{- include "latch.labels" . | nindent 4 }}
  {{- if not .Values.preflight.only }}
  annotations:
    helm.sh/resource-policy: keep
  {{- end }}
rules:
  - apiGroups: [latch-policy.github.io]
    resources: [latchnetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [policy.networking.k8s.io]
    resources: [adminnetworkpolicies, baselineadminnetworkpolicies]
    verbs: [list, watch]
  # For the Services that policies name, and to find the hub.
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: latch-policies
  labels:
    {{- include "latch.labels" . | nindent 4 }}
  {{- if not .Values.preflight.only }}
  annotations:
    helm.sh/resource-policy: keep
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: latch-policies}
subjects:
  - {kind: ServiceAccount, name: latch, namespace: {{ quote .Release.Namespace }}}
  {{- if include "latch.hubEnabled" . }}
  - {kind: ServiceAccount, name: latch-hub, namespace: {{ quote .Release.Namespace }}}
  {{- end }}
{{- if not .Values.preflight.only }}
{{- range $role, $verbs := dict "view" "get, list, watch" "edit" "create, update, patch, delete, deletecollection" }}
---
# The admin role includes edit, and that includes view.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: latch-policies-{{ $role }}
  labels:
    {{- include "latch.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - apiGroups: [latch-policy.github.io]
    resources: [latchnetworkpolicies]
    verbs: [{{ $verbs }}]
{{- end }}
{{- end }}
