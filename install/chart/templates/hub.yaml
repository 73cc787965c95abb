{{- if include "latch.hubEnabled" . }}
{{- $hub := include "latch.hub" . | fromYaml }}
{{- /* Each replica takes a port of its node, and one that cannot be placed would stall a rollout. */}}
{{- $replicas := $hub.replicas }}
{{- with (lookup "v1" "Node" "" "").items }}
{{- $replicas = min $replicas (len .) }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: latch-hub
  namespace: {{ quote .Release.Namespace }}
  labels:
    app.kubernetes.io/name: latch-hub
    {{- include "latch.labels" . | nindent 4 }}
spec:
  replicas: {{ $replicas }}
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      app.kubernetes.io/name: latch-hub
  template:
    metadata:
      labels:
        {{- merge (dict "app.kubernetes.io/name" "latch-hub") (include "latch.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- $placed := merge (pick $hub "nodeSelector") (pick .Values "imagePullSecrets" "nodeSelector" "priorityClassName") }}
      {{- include "latch.pod" (dict "Values" $placed) | nindent 6 }}
      {{- with $hub.affinity | default (include "latch.nodeAffinity" . | fromYaml) }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: topology.kubernetes.io/zone
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: latch-hub
      tolerations:
        {{- include "latch.liveTolerations" . | trim | nindent 8 }}
        # It starts before the pod network does.
        {{- range list "node.kubernetes.io/not-ready" "node.kubernetes.io/network-unavailable" "node.cloudprovider.kubernetes.io/uninitialized" }}
        - {key: {{ . }}, operator: Exists, effect: NoSchedule}
        {{- end }}
        {{- range list "node.kubernetes.io/not-ready" "node.kubernetes.io/unreachable" }}
        - {key: {{ . }}, operator: Exists, effect: NoExecute, tolerationSeconds: 120}
        {{- end }}
        {{- with $hub.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      serviceAccountName: latch-hub
      containers:
        - name: hub
          {{- include "latch.image" . | nindent 10 }}
          command: [latch-hub]
          args:
            - {{ print "--namespace=" .Release.Namespace | quote }}
            - "--listen=:{{ $hub.port }}"
            - "--advertise-host=$(POD_IP)"
            - "--metrics-address={{ ternary "" "127.0.0.1" .Values.metrics.expose }}:{{ $hub.metricsPort }}"
            {{- if include "latch.taints" . }}
            - "--taint-after={{ .Values.startupTaint.after | default "2m" }}"
            - "--taint-max-percent={{ dig "maxPercent" 10 .Values.startupTaint }}"
            {{- end }}
            {{- range $key, $value := omit (.Values.traffic | default dict) "events" }}
            - "--report-{{ kebabcase $key }}={{ kindIs "string" $value | ternary $value (int64 $value) }}"
            {{- end }}
            {{- range $hub.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- include "latch.env" . | nindent 12 }}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: grpc, containerPort: {{ $hub.port }}}
            - {name: metrics, containerPort: {{ $hub.metricsPort }}}
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: metrics, path: /healthz}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: metrics, path: /readyz}
            periodSeconds: 2
            timeoutSeconds: 5
          resources: {{- toYaml $hub.resources | nindent 12 }}
          securityContext: {{- include "latch.unprivileged" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
---
# Daemons read its endpoints, and so need neither kube-proxy nor DNS.
apiVersion: v1
kind: Service
metadata:
  name: latch-hub
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "latch.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: latch-hub
  ports:
    - {name: grpc, port: {{ $hub.port }}, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: latch-hub
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "latch.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: latch-hub
{{- end }}
