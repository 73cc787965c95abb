{{- if not .Values.preflight.only }}
{{- if lookup "apps/v1" "DaemonSet" .Release.Namespace "latch-remove" }}
{{- fail (printf "an uninstall is unfinished and would undo this install; first run: kubectl -n %s delete daemonset latch-remove" .Release.Namespace) }}
{{- end }}
{{- $hub := include "latch.hub" . | fromYaml }}
{{- $security := .Values.security }}
{{- $flowLogDir := include "latch.flowLogDir" . }}
{{- $mounts := and $security.hostPID (not $security.privileged) -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: latch
  namespace: {{ quote .Release.Namespace }}
  labels:
    app.kubernetes.io/name: latch
    {{- include "latch.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: latch
  minReadySeconds: {{ hasKey .Values "minReadySeconds" | ternary .Values.minReadySeconds 10 }}
  updateStrategy:
    type: {{ .Values.updateStrategy.type }}
    {{- if eq .Values.updateStrategy.type "RollingUpdate" }}
    rollingUpdate: {{- toYaml .Values.updateStrategy.rollingUpdate | nindent 6 }}
    {{- end }}
  template:
    metadata:
      labels:
        {{- merge (dict "app.kubernetes.io/name" "latch") (include "latch.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- $own := include "latch.appArmorAnnotations" (list . ($mounts | ternary (list "preflight" "mount" "latchd") (list "preflight" "latchd"))) | fromYaml }}
        {{- merge (dict "kubectl.kubernetes.io/default-container" "latchd") .Values.podAnnotations $own | toYaml | nindent 8 }}
    spec:
      {{- include "latch.pod" . | nindent 6 }}
      tolerations: {{- include "latch.tolerations" .Values.tolerations | nindent 8 }}
      {{- with include "latch.nodeAffinity" . }}
      affinity: {{- nindent 8 . }}
      {{- end }}
      # Some runtimes name a sandbox's network namespace by a process.
      hostPID: {{ $security.hostPID }}
      serviceAccountName: latch
      terminationGracePeriodSeconds: 10
      initContainers:
        {{- include "latch.preflight" (list . "--installing") | nindent 8 }}
      {{- if $mounts }}
        - name: mount
          {{- include "latch.image" . | nindent 10 }}
          command: [latchd, mount]
          args: [{{ print "--bpf-dir=" (include "latch.bpfDir" .) | quote }}]
          resources: {{- toYaml .Values.resources.installer | nindent 12 }}
          securityContext: {{- include "latch.kernelAccess" (list . (list "SYS_ADMIN" "SYS_CHROOT" "SYS_PTRACE")) | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: bpffs, mountPath: {{ quote .Values.paths.bpffs }}}
      {{- end }}
      containers:
        - name: latchd
          {{- include "latch.image" . | nindent 10 }}
          command: [latchd]
          args:
            {{- if $hub.enabled }}
            - "--hub=latch-hub.{{ .Release.Namespace }}.svc:{{ $hub.port }}"
            - "--hub-token-file=/var/secrets/latch-hub/token"
            {{- end }}
            {{- include "latch.latchdArgs" . | nindent 12 }}
          env:
            {{- include "latch.env" . | nindent 12 }}
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
          {{- /*
          /livez fails while latchd cannot enforce or serve. It has a minute to repair
          that itself; a restart then renews its mounts, and leaves the kernel's state in force.
          */}}
          startupProbe:
            httpGet: {host: 127.0.0.1, port: metrics, path: /livez}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: metrics, path: /livez}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: metrics, path: /readyz}
            periodSeconds: 2
            timeoutSeconds: 5
          resources: {{- toYaml .Values.resources.latchd | nindent 12 }}
          securityContext: {{- include "latch.kernelAccess" (list . (include "latch.latchdCapabilities" . | fromYamlArray)) | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: run, mountPath: {{ quote .Values.paths.run }}}
            - {name: bpffs, mountPath: {{ quote .Values.paths.bpffs }}, mountPropagation: {{ $security.privileged | ternary "Bidirectional" "HostToContainer" }}}
            {{- include "latch.latchdMounts" . | nindent 12 }}
            {{- if $hub.enabled }}
            - {name: hub-token, mountPath: /var/secrets/latch-hub, readOnly: true}
            {{- end }}
            {{- with $flowLogDir }}
            - {name: flow-log, mountPath: {{ quote . }}}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
        - name: installer
          {{- include "latch.image" . | nindent 10 }}
          command: [latch-install, keep]
          args:
            {{- if .Values.startupTaint.enabled }}
            - "--node-name=$(NODE_NAME)"
            {{- end }}
            {{- include "latch.installerArgs" . | nindent 12 }}
          env:
            {{- include "latch.env" . | nindent 12 }}
          {{- range $probe, $timing := dict "startupProbe" (list 2 300) "readinessProbe" (list 20 1) }}
          {{ $probe }}:
            exec:
              command:
                - latch-install
                - check
                {{- include "latch.installerArgs" $ | nindent 16 }}
            periodSeconds: {{ first $timing }}
            timeoutSeconds: 10
            failureThreshold: {{ last $timing }}
          {{- end }}
          resources: {{- toYaml .Values.resources.installer | nindent 12 }}
          securityContext: {{- include "latch.nodeAccess" (include "latch.fileCapabilities" . | fromYamlArray) | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: run, mountPath: {{ quote .Values.paths.run }}, readOnly: true}
            {{- include "latch.cniMounts" . | nindent 12 }}
      volumes:
        {{- include "latch.volumes" . | nindent 8 }}
        {{- include "latch.latchdVolumes" . | nindent 8 }}
        - name: run
          hostPath: {path: {{ quote .Values.paths.run }}, type: DirectoryOrCreate}
        {{- if $hub.enabled }}
        # The API server does not accept this token, so the hub cannot act as a daemon.
        - name: hub-token
          projected:
            sources:
              - serviceAccountToken: {audience: latch-hub, path: token}
        {{- end }}
        {{- with $flowLogDir }}
        - name: flow-log
          hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
