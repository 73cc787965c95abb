{{- if include "latch.taints" . }}
{{- $keys := include "latch.taintKeyList" . -}}
# Helm keeps this role, its binding and the hub's account. A hub that stops for good
# removes its taints, which no hook can do at a rollback, and then deletes the three.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: latch-taint
  labels:
    {{- include "latch.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
rules:
  {{- include "latch.untaintRules" . | nindent 2 }}
  - apiGroups: [apps]
    resources: [deployments]
    resourceNames: [latch-hub]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: latch-taint
  labels:
    {{- include "latch.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: latch-taint}
subjects:
  - {kind: ServiceAccount, name: latch-hub, namespace: {{ quote .Release.Namespace }}}
{{- if .Values.admissionPolicy.enabled }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: latch-taint
  labels:
    {{- include "latch.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: from-the-hub
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:latch-hub'
  variables:
    - name: both
      expression: "[dyn(oldObject), dyn(object)]"
    - name: others
      expression: >-
        variables.both.map(o, o.spec.?taints.orValue([]).filter(t,
          !(t.key in {{ $keys }} && t.effect == 'NoSchedule' && t.?value.orValue('') in ['new-node', 'daemon-away'])))
  validations:
    - message: The hub may change nothing of a node but its own taint
      reason: Forbidden
      expression: >-
        variables.others[0] == variables.others[1]
        {{- range $part, $free := dict "metadata" "managedFields" "spec" "taints" }} &&
        variables.both.all(a, a.{{ $part }}.all(k, k == '{{ $free }}' || variables.both.all(b, k in b.{{ $part }} && b.{{ $part }}[k] == a.{{ $part }}[k])))
        {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: latch-taint
  labels:
    {{- include "latch.labels" . | nindent 4 }}
spec:
  policyName: latch-taint
  validationActions: [Deny]
{{- $version := "" }}
{{- range list "v1beta1" "v1" }}
{{- if $.Capabilities.APIVersions.Has (printf "admissionregistration.k8s.io/%s/MutatingAdmissionPolicy" .) }}
{{- $version = . }}
{{- end }}
{{- end }}
{{- if and $version (ne (toString .Values.admissionPolicy.newNodes) "false") }}
---
# This selects the nodes that the DaemonSet does, as the hub's fleet/selection.go also does.
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  name: latch-taint
  labels:
    {{- include "latch.labels" . | nindent 4 }}
spec:
  # No fault here may keep a node from joining. The hub taints what this misses.
  failurePolicy: Ignore
  reinvocationPolicy: IfNeeded
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [nodes]}
    objectSelector:
      {{- with .Values.nodeSelector }}
      matchLabels: {{ toJson . }}
      {{- end }}
      matchExpressions:
        - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
        - {key: type, operator: NotIn, values: [virtual-kubelet]}
  matchConditions:
    - name: not-tainted-yet
      expression: >-
        !object.spec.?taints.orValue([]).exists(t, t.key in {{ $keys }})
    {{- with dig "nodeAffinity" "requiredDuringSchedulingIgnoredDuringExecution" nil (include "latch.nodeAffinity" . | fromYaml) }}
    - name: meets-the-affinity
      expression: >-
        {{ include "latch.affinityExpression" . }}
    {{- end }}
    - name: tolerated-once-started
      expression: >-
        object.spec.?taints.orValue([]).all(t, t.effect == 'PreferNoSchedule' ||
          ['node.kubernetes.io/', 'node.cloudprovider.kubernetes.io/', 'karpenter.sh/unregistered',
           'startup-taint.cluster-autoscaler.kubernetes.io/', 'readiness.k8s.io/'].exists(prefix, t.key.startsWith(prefix)) ||
          {{ include "latch.tolerationExpression" .Values.tolerations }})
  variables:
    - name: taints
      expression: object.spec.?taints.orValue([])
    - name: taint
      expression: >-
        {'value': 'new-node', 'effect': 'NoSchedule', 'key':
          object.metadata.?labels[?'karpenter.sh/nodepool'].hasValue() || variables.taints.exists(t, t.key == 'karpenter.sh/unregistered')
            ? 'readiness.k8s.io/latch-not-ready' : 'startup-taint.cluster-autoscaler.kubernetes.io/latch-not-ready'}
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          size(variables.taints) > 0
            ? [JSONPatch{op: 'add', path: '/spec/taints/-', value: variables.taint}]
            : [JSONPatch{op: 'add', path: '/spec/taints', value: [variables.taint]}]
---
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: latch-taint
  labels:
    {{- include "latch.labels" . | nindent 4 }}
spec:
  policyName: latch-taint
{{- end }}
{{- end }}
{{- end }}
