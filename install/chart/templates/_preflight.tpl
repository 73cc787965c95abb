{{/* The container that runs `latchctl preflight` with latchd's flags and rights. It takes the root, and then its own flags. */}}
{{- define "latch.preflight" -}}
{{- $flags := rest . }}
{{- with first . -}}
- name: preflight
  {{- include "latch.image" . | nindent 2 }}
  command: [latchctl, preflight]
  args:
    {{- range $flags }}
    - {{ quote . }}
    {{- end }}
    - {{ print "--conf-dir=" (include "latch.cniConf" .) | quote }}
    - {{ print "--bin-dir=" (include "latch.cniBin" .) | quote }}
    - {{ print "--run-dir=" .Values.paths.run | quote }}
    - "--"
    {{- include "latch.latchdArgs" . | nindent 4 }}
  env:
    {{- include "latch.env" . | nindent 4 }}
  resources: {{- toYaml .Values.resources.latchd | nindent 4 }}
  securityContext: {{- include "latch.kernelAccess" (list . (append (include "latch.latchdCapabilities" . | fromYamlArray) "DAC_OVERRIDE")) | nindent 4 }}
  terminationMessagePolicy: FallbackToLogsOnError
  volumeMounts:
    - {name: cni-conf, mountPath: {{ include "latch.cniConf" . | quote }}, readOnly: true}
    - {name: cni-bin, mountPath: {{ include "latch.cniBin" . | quote }}, readOnly: true}
    {{- include "latch.latchdMounts" . | nindent 4 }}
    {{- with .Values.extraVolumeMounts }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
{{- end }}

{{/* What latchd and the preflight share. */}}
{{- define "latch.latchdCapabilities" -}}
{{- concat (list "NET_ADMIN" "NET_RAW" "SYS_ADMIN") (.Values.security.hostPID | ternary (list "SYS_PTRACE") list) (include "latch.extraCapabilities" . | fromYamlArray) | toYaml }}
{{- end }}

{{- define "latch.latchdMounts" -}}
- {name: tun, mountPath: /dev/net}
{{- range $i, $dir := .Values.paths.netns }}
- {name: netns-{{ $i }}, mountPath: {{ quote $dir }}, mountPropagation: HostToContainer}
{{- end }}
{{- end }}

{{- define "latch.latchdVolumes" -}}
# The directory, so that a node without the device can still run the pod.
- name: tun
  hostPath: {path: /dev/net, type: DirectoryOrCreate}
{{- range $i, $dir := .Values.paths.netns }}
- name: netns-{{ $i }}
  hostPath: {path: {{ quote $dir }}, type: DirectoryOrCreate}
{{- end }}
{{- end }}
