{{- if .Values.admissionPolicy.enabled }}
{{- if semverCompare "<1.30.0-0" .Capabilities.KubeVersion.Version }}
{{- fail (printf "the admission policy needs Kubernetes 1.30, not %s: set admissionPolicy.enabled=false" .Capabilities.KubeVersion.Version) }}
{{- end -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: latch
  labels:
    {{- include "latch.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [pods/status, nodes]
  matchConditions:
    - name: from-latch
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:latch'
  variables:
    # The API server puts a pod's node in its token.
    - name: caller
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    - name: isPod
      expression: request.resource.resource == 'pods'
    - name: after
      expression: dyn(object)
    - name: before
      expression: dyn(oldObject)
    - name: annotations
      expression: "[variables.before, variables.after].map(o, o.metadata.?annotations.orValue({}))"
  validations:
    - message: Latch may write only to its own node and to that node's pods
      reason: Forbidden
      expression: >-
        variables.caller != '' &&
        variables.caller == (variables.isPod ? variables.before.spec.?nodeName.orValue('') : request.name)
    {{- range $part, $free := dict "metadata" "k == 'managedFields' || !variables.isPod && k == 'annotations'" "spec" "!variables.isPod && k == 'taints'" "status" "variables.isPod && k == 'conditions'" }}
    - message: Latch may not make this change to {{ $part }}
      reason: Forbidden
      expression: >-
        [variables.before, variables.after].all(o, o.{{ $part }}.all(k,
          {{ $free }} ||
          k in variables.before.{{ $part }} && k in variables.after.{{ $part }} &&
          variables.before.{{ $part }}[k] == variables.after.{{ $part }}[k]))
    {{- end }}
    - message: Latch may write no condition but latch/Enforced
      reason: Forbidden
      expression: >-
        !variables.isPod ||
        variables.after.status.?conditions.orValue([]).filter(c, c.type != 'latch/Enforced') ==
        variables.before.status.?conditions.orValue([]).filter(c, c.type != 'latch/Enforced')
    - message: Latch may write no annotation but latch/addresses
      reason: Forbidden
      expression: >-
        variables.annotations.all(a, a.all(k,
          k == 'latch/addresses' || variables.annotations.all(b, k in b && b[k] == a[k])))
    # Every daemon is told of every node, and reads at most 64 addresses of each.
    - message: Latch's annotation is too long
      reason: Forbidden
      expression: >-
        variables.annotations[1].all(k, k != 'latch/addresses' || size(variables.annotations[1][k]) <= 2560) ||
        variables.annotations[0] == variables.annotations[1]
    - message: Latch may only remove the taints {{ include "latch.taintKeys" . | fromYamlArray | join ", " }}
      reason: Forbidden
      expression: >-
        variables.isPod ||
        variables.after.spec.?taints.orValue([]) ==
        variables.before.spec.?taints.orValue([]).filter(t,
          !(t.key in {{ include "latch.taintKeyList" . }}) ||
          t in variables.after.spec.?taints.orValue([]))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: latch
  labels:
    {{- include "latch.labels" . | nindent 4 }}
spec:
  policyName: latch
  validationActions: [Deny]
{{- end }}
