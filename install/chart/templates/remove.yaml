{{- /*
A stopping daemon cannot tell an uninstall from a restart, and a killed one does
nothing at all. So it never cleans up: these hooks do, after the release is gone.
*/}}
{{- define "latch.hook" -}}
name: {{ .name | default "latch-remove" }}
{{- if not .clusterWide }}
namespace: {{ quote .root.Release.Namespace }}
{{- end }}
labels:
  {{- include "latch.labels" .root | nindent 2 }}
annotations:
  helm.sh/hook: post-delete
  helm.sh/hook-weight: {{ quote .weight }}
  helm.sh/hook-delete-policy: before-hook-creation{{ if not .stays }},hook-succeeded{{ end }}
{{- end }}
{{- if not .Values.preflight.only }}
{{- $run := clean .Values.paths.run -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "latch.hook" (dict "root" . "weight" 0 "stays" true) | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: latch-remove
  template:
    metadata:
      labels:
        app.kubernetes.io/name: latch-remove
      {{- with include "latch.appArmorAnnotations" (list . (list "remove")) }}
      annotations: {{- trim . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "latch.pod" . | nindent 6 }}
      tolerations: {{- include "latch.tolerations" .Values.tolerations | nindent 8 }}
      affinity:
        {{- with include "latch.nodeAffinity" . }}
        {{- nindent 8 . }}
        {{- end }}
        # Start only once the node's daemon is gone for good.
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: latch
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 5
      initContainers:
        - name: remove
          {{- include "latch.image" . | nindent 10 }}
          command: [latch-install, remove]
          args:
            - {{ print "--conf-dir=" (include "latch.cniConf" .) | quote }}
            - {{ print "--bin-dir=" (include "latch.cniBin" .) | quote }}
            - {{ print "--cache-dir=" .Values.paths.cniCache | quote }}
            - {{ print "--run-dir=/host" $run | quote }}
            - {{ print "--bpf-dir=" (include "latch.bpfDir" .) | quote }}
            - "--keep-binary={{ .Values.uninstall.keepBinary }}"
          resources: {{- toYaml .Values.resources.installer | nindent 12 }}
          {{- $capabilities := concat (include "latch.fileCapabilities" . | fromYamlArray) (list "BPF" "NET_ADMIN") }}
          securityContext: {{- include "latch.kernelAccess" (list . $capabilities) | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            {{- include "latch.cniMounts" . | nindent 12 }}
            - {name: cni-cache, mountPath: {{ quote .Values.paths.cniCache }}}
            - {name: bpffs, mountPath: {{ quote .Values.paths.bpffs }}}
            # The parent, since a mount point cannot be deleted.
            - {name: run-parent, mountPath: {{ print "/host" (dir $run) | quote }}, mountPropagation: HostToContainer}
      containers:
        - name: done
          {{- include "latch.image" . | nindent 10 }}
          command: [latch-install, idle]
          resources: {{- toYaml .Values.resources.installer | nindent 12 }}
          securityContext: {{- include "latch.unprivileged" . | nindent 12 }}
      volumes:
        {{- include "latch.volumes" . | nindent 8 }}
        - name: cni-cache
          hostPath: {path: {{ quote .Values.paths.cniCache }}, type: DirectoryOrCreate}
        - name: run-parent
          hostPath: {path: {{ dir $run | quote }}, type: DirectoryOrCreate}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "latch.hook" (dict "root" . "weight" 1) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "latch.hook" (dict "root" . "weight" 1) | nindent 2 }}
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [latch-remove]
    verbs: [get, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "latch.hook" (dict "root" . "weight" 2) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: latch-remove}
subjects:
  - {kind: ServiceAccount, name: latch-remove, namespace: {{ quote .Release.Namespace }}}
{{- if .Values.startupTaint.enabled }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "latch.hook" (dict "root" . "weight" 1 "clusterWide" true) | nindent 2 }}
rules:
  {{- include "latch.untaintRules" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "latch.hook" (dict "root" . "weight" 2 "clusterWide" true) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: latch-remove}
subjects:
  - {kind: ServiceAccount, name: latch-remove, namespace: {{ quote .Release.Namespace }}}
{{- end }}
---
# As hooks, these two replace the ones that Helm has kept, and are then deleted.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "latch.hook" (dict "root" . "name" "latch-policies" "weight" 1 "clusterWide" true) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "latch.hook" (dict "root" . "name" "latch-policies" "weight" 2 "clusterWide" true) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: latch-policies}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "latch.hook" (dict "root" . "weight" 3) | nindent 2 }}
spec:
  backoffLimit: 0
  template:
    spec:
      {{- include "latch.pod" . | nindent 6 }}
      {{- with include "latch.nodeAffinity" . }}
      affinity: {{- nindent 8 . }}
      {{- end }}
      tolerations:
        - {key: node.kubernetes.io/unschedulable, operator: Exists}
        {{- include "latch.liveTolerations" . | trim | nindent 8 }}
      serviceAccountName: latch-remove
      restartPolicy: Never
      containers:
        {{- if .Values.startupTaint.enabled }}
        - name: untaint
          {{- include "latch.image" . | nindent 10 }}
          command: [latch-hub, untaint]
          args: [{{ print "--namespace=" .Release.Namespace | quote }}]
          env:
            {{- include "latch.env" . | nindent 12 }}
          resources: {{- toYaml .Values.resources.installer | nindent 12 }}
          securityContext: {{- include "latch.unprivileged" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
        {{- end }}
        - name: wait
          {{- include "latch.image" . | nindent 10 }}
          command: [latch-install, finish-removal]
          args: ["--timeout={{ .Values.uninstall.timeout }}", {{ quote .Release.Namespace }}, latch-remove]
          env:
            {{- include "latch.env" . | nindent 12 }}
          resources: {{- toYaml .Values.resources.installer | nindent 12 }}
          securityContext: {{- include "latch.unprivileged" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
