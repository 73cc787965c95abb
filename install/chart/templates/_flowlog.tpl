{{/* Not empty if latchd can write to a path with no volume for the flow log. Its root file system is read-only. */}}
{{- define "latch.writable" -}}
{{- $values := (first .).Values }}
{{- $path := include "latch.resolved" (last .) }}
{{- $dirs := list "/dev" "/proc" $values.paths.run }}
{{- range $values.extraVolumeMounts }}
{{- if not .readOnly }}
{{- $dirs = append $dirs .mountPath }}
{{- end }}
{{- end }}
{{- range $dirs }}
{{- if hasPrefix (include "latch.resolved" .) $path }}true{{ end }}
{{- end }}
{{- if has (last .) (list "" "-") }}true{{ end }}
{{- end }}

{{/* A path with a final slash. In the image, /var/run is a link to /run. */}}
{{- define "latch.resolved" -}}
{{- regexReplaceAll "^/var/run/" (print (clean . | trimSuffix "/") "/") "/run/" }}
{{- end }}

{{/* The node's directory to mount for the flow log, if it needs one. */}}
{{- define "latch.flowLogDir" -}}
{{- $path := (.Values.flowLog).path | default "" }}
{{- if not (include "latch.writable" (list . $path)) }}
{{- if regexMatch "^/((var/|run/)?$|etc/$|usr/|sys/)" (include "latch.resolved" (dir $path)) }}
{{- fail (printf "flowLog.path: mounting the node's %s would hide files that latchd needs; give the log a directory of its own, as in /var/log/latch/flows.jsonl" (dir $path)) }}
{{- end }}
{{- dir $path }}
{{- end }}
{{- end }}

{{- define "latch.flowLogArgs" -}}
{{- $log := .Values.flowLog | default dict }}
{{- if $log.path }}
- {{ print "--flow-log=" $log.path | quote }}
{{- if and (ne $log.path "-") (hasKey $log "maxBytes") }}
- "--flow-log-max-bytes={{ int64 $log.maxBytes }}"
{{- end }}
{{- with $log.verdicts }}
- "--flow-log-verdicts={{ join "," . }}"
{{- end }}
{{- end }}
{{- end }}

{{/* Refuses a --flow-log among the extra arguments that latchd could not write. */}}
{{- define "latch.checkExtraFlowLog" -}}
{{- $previous := "" }}
{{- range .Values.latchd.extraArgs }}
{{- if or (hasPrefix "--flow-log=" .) (eq $previous "--flow-log") }}
{{- $path := trimPrefix "--flow-log=" . }}
{{- if not (include "latch.writable" (list $ $path)) }}
{{- fail (printf "latchd.extraArgs: --flow-log %s is on the container's read-only file system; remove that argument and set flowLog.path, which mounts the node's directory, or add a volume with extraVolumes and extraVolumeMounts" $path) }}
{{- end }}
{{- end }}
{{- $previous = . }}
{{- end }}
{{- end }}
