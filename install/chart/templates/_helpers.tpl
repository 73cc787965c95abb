{{- define "latch.labels" -}}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/part-of: latch
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "latch.image" -}}
{{- with .Values.image -}}
image: {{ printf "%s:%s%s" .repository (.tag | default $.Chart.AppVersion) (empty .digest | ternary "" (print "@" .digest)) | quote }}
imagePullPolicy: {{ .pullPolicy }}
{{- end }}
{{- end }}

{{- define "latch.preset" -}}
{{- index (.Files.Get "presets.yaml" | fromYaml) (.Values.preset | default "default") | toYaml }}
{{- end }}

{{- define "latch.cniConf" -}}
{{- .Values.paths.cniConf | default (include "latch.preset" . | fromYaml).cniConf | clean }}
{{- end }}

{{- define "latch.cniBin" -}}
{{- .Values.paths.cniBin | default (include "latch.preset" . | fromYaml).cniBin | clean }}
{{- end }}

{{- define "latch.bpfDir" -}}
{{- print .Values.paths.bpffs "/latch" | clean }}
{{- end }}

{{- define "latch.nodeAffinity" -}}
{{- with .Values.nodeAffinity | default (include "latch.preset" . | fromYaml).nodeAffinity }}
{{- dict "nodeAffinity" . | toYaml }}
{{- end }}
{{- end }}

{{/* What all our pods share. None may need the CNI chain in order to start. */}}
{{- define "latch.pod" -}}
hostNetwork: true
enableServiceLinks: false
{{- with .Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with pick .Values "imagePullSecrets" "nodeSelector" }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "latch.env" -}}
- name: NODE_NAME
  valueFrom:
    fieldRef: {fieldPath: spec.nodeName}
{{- if .Values.apiServer.host }}
- name: KUBERNETES_SERVICE_HOST
  value: {{ quote .Values.apiServer.host }}
- name: KUBERNETES_SERVICE_PORT
  value: {{ quote .Values.apiServer.port }}
{{- end }}
{{- end }}

{{/* CNI directories are mounted at their own paths, so that messages name the node's files. */}}
{{- define "latch.cniMounts" -}}
- {name: cni-conf, mountPath: {{ include "latch.cniConf" . | quote }}}
- {name: cni-bin, mountPath: {{ include "latch.cniBin" . | quote }}}
{{- end }}

{{- define "latch.volumes" -}}
- name: cni-conf
  hostPath: {path: {{ include "latch.cniConf" . | quote }}, type: DirectoryOrCreate}
- name: cni-bin
  hostPath: {path: {{ include "latch.cniBin" . | quote }}, type: DirectoryOrCreate}
- name: bpffs
  hostPath: {path: {{ quote .Values.paths.bpffs }}, type: DirectoryOrCreate}
{{- end }}

{{/* The security contexts, from least to most. SECURITY.md says what each capability is for. */}}
{{- define "latch.confined" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
{{- /* Some runtimes' profiles allow the bpf call with SYS_ADMIN, but not with BPF alone. */}}
seccompProfile: {type: {{ and (has "BPF" .) (not (has "SYS_ADMIN" .)) | ternary "Unconfined" "RuntimeDefault" }}}
capabilities: {drop: [ALL]{{ with . }}, add: [{{ uniq . | sortAlpha | join ", " }}]{{ end }}}
{{- end }}

{{- define "latch.unprivileged" -}}
{{ include "latch.confined" list }}
runAsNonRoot: true
runAsUser: 65534
{{- end }}

{{/* SELinux denies any other type access to the node's files. */}}
{{- define "latch.nodeAccess" -}}
{{ include "latch.confined" . }}
seLinuxOptions: {type: spc_t}
{{- end }}

{{/* Only Linux 5.10 counts maps as locked memory. Elsewhere SYS_RESOURCE is of no use, and a runtime may lack it. */}}
{{- define "latch.extraCapabilities" -}}
{{- $extra := concat .Values.security.extraCapabilities ((include "latch.preset" . | fromYaml).capabilities | default list) }}
{{- if not (or .Values.security.privileged (has "SYS_RESOURCE" $extra)) }}
{{- range (lookup "v1" "Node" "" "").items }}
{{- if hasPrefix "5.10." (dig "status" "nodeInfo" "kernelVersion" "" .) }}
{{- $extra = append $extra "SYS_RESOURCE" }}
{{- break }}
{{- end }}
{{- end }}
{{- end }}
{{- toYaml $extra }}
{{- end }}

{{/* The runtimes' AppArmor profile forbids mounts, writes under /sys/fs/bpf, and access to other processes. */}}
{{- define "latch.kernelAccess" -}}
{{- $root := first . }}
{{- if $root.Values.security.privileged -}}
privileged: true
readOnlyRootFilesystem: true
{{- else -}}
{{ include "latch.nodeAccess" (last .) }}
{{- if semverCompare ">=1.30.0-0" $root.Capabilities.KubeVersion.Version }}
appArmorProfile: {type: Unconfined}
{{- end }}
{{- end }}
{{- end }}

{{- define "latch.appArmorAnnotations" -}}
{{- if semverCompare "<1.30.0-0" (first .).Capabilities.KubeVersion.Version }}
{{- range last . }}
container.apparmor.security.beta.kubernetes.io/{{ . }}: unconfined
{{- end }}
{{- end }}
{{- end }}

{{/* To edit a file that root does not own, and keep its owner and mode. */}}
{{- define "latch.fileCapabilities" -}}
[CHOWN, DAC_OVERRIDE, FOWNER, LEASE]
{{- end }}

{{- define "latch.installerArgs" -}}
- {{ print "--conf-dir=" (include "latch.cniConf" .) | quote }}
- {{ print "--bin-dir=" (include "latch.cniBin" .) | quote }}
- {{ print "--run-dir=" .Values.paths.run | quote }}
- "--drop-in={{ .Values.chain.dropIn }}"
{{- end }}

{{- define "latch.latchdArgs" -}}
{{- $d := .Values.latchd }}
{{- $traffic := .Values.traffic | default dict }}
{{- $flags := dict
  "run-dir" .Values.paths.run
  "bpf-dir" (include "latch.bpfDir" .)
  "no-mount" (not .Values.security.privileged)
  "netns-dirs" (join "," .Values.paths.netns)
  "metrics-address" (print (ternary "" "127.0.0.1" .Values.metrics.expose) ":" .Values.metrics.port)
  "report-addresses" (ternary "false" "" (eq (toString $d.reportAddresses) "false"))
  "traffic-events" (ternary "false" "" (eq (toString $traffic.events) "false"))
  "report-peers" $traffic.peers
  "routing-namespaces" (join "," $d.routingNamespaces)
  "networks-outside-policy" (join "," $d.networksOutsidePolicy)
  "trusted-resolvers" (join "," .Values.dns.trustedResolvers) }}
{{- range $key, $value := pick $d "logLevel" "audit" "denyAction" "tcHook" "verdictHook" "checkInterval" "sweepInterval" }}
{{- $_ := set $flags (kebabcase $key) $value }}
{{- end }}
{{- range $key, $value := pick $d "maxFlows" "maxFlowsPerPod" "maxPendingFlows" "maxAddresses" "maxRows" "eventRate" }}
{{- $_ := set $flags (kebabcase $key) (int64 $value) }}
{{- end }}
{{- with $d.packetMark }}
{{- $_ := set $flags "packet-mark" (ternary . (printf "%#x" (int64 .)) (kindIs "string" .)) }}
{{- end }}
{{- range $key, $value := $d.timeouts }}
{{- $_ := set $flags (print "timeout-" (kebabcase $key)) $value }}
{{- end -}}
- "--node-name=$(NODE_NAME)"
{{- range $name, $value := $flags }}
{{- if $value }}
- {{ printf "--%s=%v" $name $value | quote }}
{{- end }}
{{- end }}
{{- include "latch.flowLogArgs" . }}
{{- include "latch.checkExtraFlowLog" . }}
{{- range $d.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}
