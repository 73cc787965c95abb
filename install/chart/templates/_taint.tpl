{{- define "latch.taintKeys" -}}
[latch/not-ready, startup-taint.cluster-autoscaler.kubernetes.io/latch-not-ready, readiness.k8s.io/latch-not-ready]
{{- end }}

{{/* The same, in CEL. */}}
{{- define "latch.taintKeyList" -}}
['{{ include "latch.taintKeys" . | fromYamlArray | join "', '" }}']
{{- end }}

{{/* Not empty if Latch sets the taint itself. That takes the hub, which removes it at a rollback. */}}
{{- define "latch.taints" -}}
{{- if and .Values.startupTaint.enabled (include "latch.hubEnabled" .) }}true{{ end }}
{{- end }}

{{/* The given tolerations, and those without which the taint would keep Latch itself off the node. */}}
{{- define "latch.tolerations" -}}
{{- $all := . | default list }}
{{- if not (has (dict "operator" "Exists") $all) }}
{{- range include "latch.taintKeys" . | fromYamlArray }}
{{- $all = append $all (dict "key" . "operator" "Exists") }}
{{- end }}
{{- end }}
{{- toYaml $all }}
{{- end }}

{{/* What it takes to remove every taint, and then the ClusterRole latch-taint with its binding and account. */}}
{{- define "latch.untaintRules" -}}
- apiGroups: [""]
  resources: [nodes]
  verbs: [get, list, patch]
- apiGroups: [rbac.authorization.k8s.io]
  resources: [clusterroles]
  resourceNames: [latch-taint]
  verbs: [get, delete]
# To set an owner, which some clusters allow only with the right to delete.
- apiGroups: [rbac.authorization.k8s.io]
  resources: [clusterrolebindings]
  resourceNames: [latch-taint]
  verbs: [patch, delete]
- apiGroups: [""]
  resources: [serviceaccounts]
  resourceNames: [latch-hub]
  verbs: [get, patch, delete]
{{- end }}

{{/* CEL for whether a node meets a required node affinity. */}}
{{- define "latch.affinityExpression" -}}
false
{{- range .nodeSelectorTerms }}
{{- if or .matchExpressions .matchFields }} || true
{{- range .matchFields }} && (object.metadata.name in {{ toJson .values }}) == {{ eq .operator "In" }}{{ end }}
{{- range .matchExpressions }}
{{- $label := printf "object.metadata.?labels[?%q]" .key }}
{{- if has .operator (list "In" "NotIn") }} && ({{ $label }}.hasValue() && {{ $label }}.value() in {{ toJson .values }}) == {{ eq .operator "In" }}
{{- else if has .operator (list "Gt" "Lt") }} && {{ $label }}.orValue('').matches('^-?[0-9]+$') && int({{ $label }}.value()) {{ eq .operator "Gt" | ternary ">" "<" }} {{ first .values | int64 }}
{{- else }} && {{ $label }}.hasValue() == {{ eq .operator "Exists" }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* CEL for whether one of some tolerations tolerates the taint t. */}}
{{- define "latch.tolerationExpression" -}}
false
{{- range . }} || true
{{- with .key }} && t.key == {{ toJson . }}{{ end }}
{{- with .effect }} && t.effect == {{ toJson . }}{{ end }}
{{- if ne (toString .operator) "Exists" }} && t.?value.orValue('') == {{ .value | default "" | toJson }}{{ end }}
{{- end }}
{{- end }}
