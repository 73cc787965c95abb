{{- $labels := merge (dict) .Values.monitoring.labels (include "latch.labels" . | fromYaml) }}
{{- if .Values.monitoring.podMonitor }}
{{- if not .Values.metrics.expose }}
{{- fail "monitoring.podMonitor needs metrics.expose=true, or Prometheus cannot reach the daemons" }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: latch
  namespace: {{ quote .Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [latch, latch-hub]}
  podMetricsEndpoints:
    - port: metrics
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: latch
  namespace: {{ quote .Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: latch-dashboard
  namespace: {{ quote .Release.Namespace }}
  labels: {{- merge (dict) $labels (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  latch.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
