---
# Source: latch/templates/remove.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: latch-remove
  namespace: "kube-system"
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-weight: "1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
---
# Source: latch/templates/remove.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: latch-remove
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-weight: "1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
rules:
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
---
# Source: latch/templates/remove.yaml
# As hooks, these two replace the ones that Helm has kept, and are then deleted.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: latch-policies
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-weight: "1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
---
# Source: latch/templates/remove.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: latch-remove
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-weight: "2"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: latch-remove}
subjects:
  - {kind: ServiceAccount, name: latch-remove, namespace: "kube-system"}
---
# Source: latch/templates/remove.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: latch-policies
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-weight: "2"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: latch-policies}
---
# Source: latch/templates/remove.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: latch-remove
  namespace: "kube-system"
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-weight: "1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [latch-remove]
    verbs: [get, delete]
---
# Source: latch/templates/remove.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: latch-remove
  namespace: "kube-system"
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-weight: "2"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: latch-remove}
subjects:
  - {kind: ServiceAccount, name: latch-remove, namespace: "kube-system"}
---
# Source: latch/templates/remove.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: latch-remove
  namespace: "kube-system"
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-weight: "0"
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: latch-remove
  template:
    metadata:
      labels:
        app.kubernetes.io/name: latch-remove
    spec:
      hostNetwork: true
      enableServiceLinks: false
      priorityClassName: "system-node-critical"
      imagePullSecrets: []
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      affinity:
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
          image: "localhost/latch:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [latch-install, remove]
          args:
            - "--conf-dir=/etc/cni/net.d"
            - "--bin-dir=/opt/cni/bin"
            - "--cache-dir=/var/lib/cni"
            - "--run-dir=/host/run/latch"
            - "--bpf-dir=/sys/fs/bpf/latch"
            - "--keep-binary=false"
          resources:
            limits:
              memory: 256Mi
            requests:
              cpu: 5m
              memory: 24Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: Unconfined}
            capabilities: {drop: [ALL], add: [BPF, CHOWN, DAC_OVERRIDE, FOWNER, LEASE, NET_ADMIN]}
            seLinuxOptions: {type: spc_t}
            appArmorProfile: {type: Unconfined}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: cni-conf, mountPath: "/etc/cni/net.d"}
            - {name: cni-bin, mountPath: "/opt/cni/bin"}
            - {name: cni-cache, mountPath: "/var/lib/cni"}
            - {name: bpffs, mountPath: "/sys/fs/bpf"}
            # The parent, since a mount point cannot be deleted.
            - {name: run-parent, mountPath: "/host/run", mountPropagation: HostToContainer}
      containers:
        - name: done
          image: "localhost/latch:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [latch-install, idle]
          resources:
            limits:
              memory: 256Mi
            requests:
              cpu: 5m
              memory: 24Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities: {drop: [ALL]}
            runAsNonRoot: true
            runAsUser: 65534
      volumes:
        - name: cni-conf
          hostPath: {path: "/etc/cni/net.d", type: DirectoryOrCreate}
        - name: cni-bin
          hostPath: {path: "/opt/cni/bin", type: DirectoryOrCreate}
        - name: bpffs
          hostPath: {path: "/sys/fs/bpf", type: DirectoryOrCreate}
        - name: cni-cache
          hostPath: {path: "/var/lib/cni", type: DirectoryOrCreate}
        - name: run-parent
          hostPath: {path: "/run", type: DirectoryOrCreate}
---
# Source: latch/templates/remove.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: latch-remove
  namespace: "kube-system"
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-weight: "3"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 0
  template:
    spec:
      hostNetwork: true
      enableServiceLinks: false
      priorityClassName: "system-node-critical"
      imagePullSecrets: []
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - {key: node.kubernetes.io/unschedulable, operator: Exists}
        - {key: node-role.kubernetes.io/control-plane, operator: Exists}
        - {key: CriticalAddonsOnly, operator: Exists}
        - {key: latch/not-ready, operator: Exists}
        - {key: startup-taint.cluster-autoscaler.kubernetes.io/latch-not-ready, operator: Exists}
        - {key: readiness.k8s.io/latch-not-ready, operator: Exists}
      serviceAccountName: latch-remove
      restartPolicy: Never
      containers:
        - name: untaint
          image: "localhost/latch:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [latch-hub, untaint]
          args: ["--namespace=kube-system"]
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          resources:
            limits:
              memory: 256Mi
            requests:
              cpu: 5m
              memory: 24Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities: {drop: [ALL]}
            runAsNonRoot: true
            runAsUser: 65534
          terminationMessagePolicy: FallbackToLogsOnError
        - name: wait
          image: "localhost/latch:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [latch-install, finish-removal]
          args: ["--timeout=4m", "kube-system", latch-remove]
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          resources:
            limits:
              memory: 256Mi
            requests:
              cpu: 5m
              memory: 24Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities: {drop: [ALL]}
            runAsNonRoot: true
            runAsUser: 65534
          terminationMessagePolicy: FallbackToLogsOnError


