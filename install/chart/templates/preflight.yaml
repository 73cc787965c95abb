{{- if .Values.preflight.only }}
{{- if lookup "apps/v1" "DaemonSet" .Release.Namespace "latch" }}
{{- fail "preflight.only would take latchd off nodes whose pods need it in order to start: uninstall Latch first" }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: latch-preflight
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "latch.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: latch-preflight
  template:
    metadata:
      labels:
        app.kubernetes.io/name: latch-preflight
      {{- with include "latch.appArmorAnnotations" (list . (list "preflight")) }}
      annotations: {{- trim . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "latch.pod" . | nindent 6 }}
      tolerations: {{- include "latch.tolerations" .Values.tolerations | nindent 8 }}
      {{- with include "latch.nodeAffinity" . }}
      affinity: {{- nindent 8 . }}
      {{- end }}
      hostPID: {{ .Values.security.hostPID }}
      serviceAccountName: latch
      terminationGracePeriodSeconds: 5
      initContainers:
        {{- include "latch.preflight" (list .) | nindent 8 }}
      containers:
        - name: done
          {{- include "latch.image" . | nindent 10 }}
          command: [latch-install, idle]
          resources: {{- toYaml .Values.resources.installer | nindent 12 }}
          securityContext: {{- include "latch.unprivileged" . | nindent 12 }}
      volumes:
        {{- include "latch.volumes" . | nindent 8 }}
        {{- include "latch.latchdVolumes" . | nindent 8 }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
