{{/* The hub's values. An upgrade with --reuse-values from a release without a hub has none. */}}
{{- define "latch.hub" -}}
{{- $hub := dict "enabled" true "replicas" 2 "port" 9848 "metricsPort" 9849 "resources" (dict "requests" (dict "cpu" "100m" "memory" "128Mi")) }}
{{- range $key, $value := .Values.hub }}
{{- $_ := set $hub $key $value }}
{{- end }}
{{- $_ := set $hub "enabled" (and $hub.enabled (not .Values.preflight.only)) }}
{{- toYaml $hub }}
{{- end }}

{{- define "latch.hubEnabled" -}}
{{- if (include "latch.hub" . | fromYaml).enabled }}true{{ end }}
{{- end }}

{{/* The rights to read what the model holds, less those in the ClusterRole latch-policies. */}}
{{- define "latch.readRules" -}}
- apiGroups: [""]
  resources: [pods, namespaces, nodes]
  verbs: [list, watch]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [list, watch]
- apiGroups: [policy.networking.k8s.io]
  resources: [clusternetworkpolicies]
  verbs: [list, watch]
{{- end }}

{{/* Only taints that are named, so that a pod which runs anywhere never lands on a dead node. */}}
{{- define "latch.liveTolerations" -}}
{{- range concat (list "node-role.kubernetes.io/control-plane" "CriticalAddonsOnly") (include "latch.taintKeys" . | fromYamlArray) }}
- {key: {{ . }}, operator: Exists}
{{- end }}
{{- range .Values.tolerations }}
{{- if and .key (not (has .key (list "node.kubernetes.io/unreachable" "node.kubernetes.io/not-ready"))) }}
- {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}
