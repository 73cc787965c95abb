---
# Source: latch/templates/hub.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: latch-hub
  namespace: "kube-system"
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: latch-hub

---
# Source: latch/templates/hub-rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: latch-hub
  namespace: "kube-system"
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/resource-policy: keep
---
# Source: latch/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: latch
  namespace: "kube-system"
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
---
# Source: latch/templates/policystatus.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: policystatuses.latch-policy.github.io
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
spec:
  group: latch-policy.github.io
  scope: Namespaced
  names: {kind: PolicyStatus, listKind: PolicyStatusList, plural: policystatuses, singular: policystatus}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Policies, type: integer, jsonPath: .status.total}
        - {name: Enforced, type: integer, jsonPath: .status.enforced}
      schema:
        openAPIV3Schema:
          description: Which of a namespace's policies are in force on every node. Latch's hub writes it, and `kubectl latch wait` watches it.
          type: object
          properties:
            status:
              type: object
              properties:
                namespaceVersion: {type: string, description: The Namespace's resource version.}
                total: {type: integer}
                enforced: {type: integer}
                clusterPolicies: {type: array, items: {type: string}, description: The tiers and directions in which cluster-wide policies can select pods here.}
                omitted: {type: integer, description: Policies for which the list has no room. They changed longest ago.}
                policies:
                  type: array
                  items:
                    type: object
                    properties:
                      kind: {type: string}
                      name: {type: string}
                      uid: {type: string}
                      generation: {type: integer}
                      resourceVersion: {type: string}
                      deleted: {type: string, format: date-time, description: Set if the state is that of the policy's deletion.}
                      audit: {type: boolean}
                      state: {type: string, description: "Enforced, Pending or Degraded."}
                      nodeCount: {type: integer, description: The nodes that keep it from being Enforced.}
                      nodes:
                        description: The first ten of those.
                        type: array
                        items:
                          type: object
                          properties:
                            name: {type: string}
                            reason: {type: string}
                            message: {type: string}

---
# Source: latch/templates/trafficreport.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: trafficreports.latch-policy.github.io
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
spec:
  group: latch-policy.github.io
  scope: Namespaced
  names: {kind: TrafficReport, listKind: TrafficReportList, plural: trafficreports, singular: trafficreport}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Since, type: date, jsonPath: .coverage.since}
        - {name: Written, type: date, jsonPath: .coverage.until}
        - {name: Last loss, type: date, jsonPath: .coverage.loss.last}
      schema:
        openAPIV3Schema:
          description: The distinct connections of a namespace's pods. Latch's hub writes it, and `kubectl latch traffic` prints it.
          type: object
          properties:
            coverage:
              description: The period that the report covers, and what it lacks.
              type: object
              properties:
                since: {type: string, format: date-time}
                until: {type: string, format: date-time, description: The time of the last write.}
                silentNodes: {type: integer, description: Nodes that run pods of the namespace and were not connected at the last write.}
                loss:
                  type: object
                  properties:
                    records: {type: integer, description: Flow records that were sampled away or could not be attributed.}
                    evicted: {type: integer, description: Entries that were dropped to keep within a size limit.}
                    last: {type: string, format: date-time}
            compressed:
              description: Further connections as gzipped JSON, if the report would otherwise pass its size limit.
              type: string
              format: byte
            connections:
              description: One entry for all connections that have the same ends, port and verdict. Denials come first.
              type: array
              items:
                type: object
                properties:
                  from:
                    description: A workload, a node or an outside address. A star is a name that is hidden, unknown or one of several.
                    type: object
                    properties:
                      namespace: {type: string}
                      workload: {type: string}
                      node: {type: string}
                      address: {type: string}
                  to:
                    description: A workload, a node or an outside address. A star is a name that is hidden, unknown or one of several.
                    type: object
                    properties:
                      namespace: {type: string}
                      workload: {type: string}
                      node: {type: string}
                      address: {type: string}
                  service: {type: string, description: The Service that was last dialled.}
                  domain: {type: string, description: The name that the source resolved.}
                  protocol: {type: string}
                  port: {type: integer}
                  endPort: {type: integer, description: Set for a scan of some ports from port to endPort.}
                  verdict: {type: string, enum: [allow, audit, deny, cut]}
                  egress:
                    description: The latest decision for this side, with the rule that matched or the policies that isolate the pod.
                    type: object
                    properties:
                      verdict: {type: string, enum: [allow, audit, deny, cut]}
                      policy: {type: string}
                      rule: {type: integer}
                      isolatedBy: {type: array, items: {type: string}}
                  ingress:
                    description: The latest decision for this side, with the rule that matched or the policies that isolate the pod.
                    type: object
                    properties:
                      verdict: {type: string, enum: [allow, audit, deny, cut]}
                      policy: {type: string}
                      rule: {type: integer}
                      isolatedBy: {type: array, items: {type: string}}
                  firstSeen: {type: string, format: date-time}
                  lastSeen: {type: string, format: date-time}
                  count: {type: integer, description: An approximate number of connections.}

---
# Source: latch/templates/hub-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: latch-hub
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [""]
    resources: [pods, namespaces, nodes]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [latch-policy.github.io]
    resources: [policystatuses, trafficreports]
    verbs: [get, list, watch, create, update, delete]
  # The condition Enforced.
  - apiGroups: [latch-policy.github.io]
    resources: [latchnetworkpolicies/status]
    verbs: [patch]
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies/status, adminnetworkpolicies/status, baselineadminnetworkpolicies/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
# Source: latch/templates/hub-rbac.yaml
# The edit and admin roles include view, and gain nothing more.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: latch-reports-view
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [latch-policy.github.io]
    resources: [policystatuses, trafficreports]
    verbs: [get, list, watch]

---
# Source: latch/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: latch
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [""]
    resources: [pods, namespaces, nodes]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
  # To report denials, a pod's state, and policies or labels that are not enforced as written.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # The pod condition, the start-up taint and the node's addresses. The admission policy narrows each.
  - apiGroups: [""]
    resources: [pods/status, nodes]
    verbs: [patch]
---
# Source: latch/templates/rbac.yaml
# Helm keeps this role and its binding at a rollback, when the daemons that are not yet
# replaced can start no pod without reading these policies. An uninstall's hook removes both.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: latch-policies
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/resource-policy: keep
rules:
  - apiGroups: [latch-policy.github.io]
    resources: [latchnetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [policy.networking.k8s.io]
    resources: [adminnetworkpolicies, baselineadminnetworkpolicies]
    verbs: [list, watch]
  # For the Services that policies name, and to find the hub.
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
# Source: latch/templates/rbac.yaml
# The admin role includes edit, and that includes view.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: latch-policies-edit
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [latch-policy.github.io]
    resources: [latchnetworkpolicies]
    verbs: [create, update, patch, delete, deletecollection]
---
# Source: latch/templates/rbac.yaml
# The admin role includes edit, and that includes view.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: latch-policies-view
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [latch-policy.github.io]
    resources: [latchnetworkpolicies]
    verbs: [get, list, watch]

---
# Source: latch/templates/taint.yaml
# Helm keeps this role, its binding and the hub's account. A hub that stops for good
# removes its taints, which no hook can do at a rollback, and then deletes the three.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: latch-taint
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/resource-policy: keep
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
  - apiGroups: [apps]
    resources: [deployments]
    resourceNames: [latch-hub]
    verbs: [get]
---
# Source: latch/templates/hub-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: latch-hub
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: latch-hub}
subjects:
  - {kind: ServiceAccount, name: latch-hub, namespace: "kube-system"}
---
# Source: latch/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: latch
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: latch}
subjects:
  - {kind: ServiceAccount, name: latch, namespace: "kube-system"}
---
# Source: latch/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: latch-policies
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/resource-policy: keep
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: latch-policies}
subjects:
  - {kind: ServiceAccount, name: latch, namespace: "kube-system"}
  - {kind: ServiceAccount, name: latch-hub, namespace: "kube-system"}
---
# Source: latch/templates/taint.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: latch-taint
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/resource-policy: keep
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: latch-taint}
subjects:
  - {kind: ServiceAccount, name: latch-hub, namespace: "kube-system"}
---
# Source: latch/templates/hub-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: latch-hub
  namespace: "kube-system"
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
rules:
  # Its certificates, its election, and the owner of both.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [latch-hub]
    verbs: [get, create, patch, update]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [latch-hub]
    verbs: [get, create, update]
  - apiGroups: [""]
    resources: [serviceaccounts]
    resourceNames: [latch-hub]
    verbs: [get]
  # Which nodes should have a daemon, and before Kubernetes 1.30 the node of a token's pod.
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [latch]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
---
# Source: latch/templates/hub-rbac.yaml
# The daemons' rights to verify the hub, and to take turns without it.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: latch
  namespace: "kube-system"
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [latch-hub]
    verbs: [get]
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [latch]
    verbs: [get]
---
# Source: latch/templates/hub-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: latch-hub
  namespace: "kube-system"
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: latch-hub}
subjects:
  - {kind: ServiceAccount, name: latch-hub, namespace: "kube-system"}
---
# Source: latch/templates/hub-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: latch
  namespace: "kube-system"
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: latch}
subjects:
  - {kind: ServiceAccount, name: latch, namespace: "kube-system"}
---
# Source: latch/templates/hub.yaml
# Daemons read its endpoints, and so need neither kube-proxy nor DNS.
apiVersion: v1
kind: Service
metadata:
  name: latch-hub
  namespace: "kube-system"
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: latch-hub
  ports:
    - {name: grpc, port: 9848, targetPort: grpc}
---
# Source: latch/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: latch
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: latch
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: latch
  minReadySeconds: 10
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: latch
        app.kubernetes.io/name: latch
        app.kubernetes.io/part-of: latch
        app.kubernetes.io/version: 0.1.0
      annotations:
        kubectl.kubernetes.io/default-container: latchd
    spec:
      hostNetwork: true
      enableServiceLinks: false
      priorityClassName: "system-node-critical"
      imagePullSecrets: []
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      # Some runtimes name a sandbox's network namespace by a process.
      hostPID: true
      serviceAccountName: latch
      terminationGracePeriodSeconds: 10
      initContainers:
        - name: preflight
          image: "localhost/latch:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [latchctl, preflight]
          args:
            - "--installing"
            - "--conf-dir=/etc/cni/net.d"
            - "--bin-dir=/opt/cni/bin"
            - "--run-dir=/run/latch"
            - "--"
            - "--node-name=$(NODE_NAME)"
            - "--bpf-dir=/sys/fs/bpf/latch"
            - "--log-level=info"
            - "--metrics-address=127.0.0.1:9847"
            - "--netns-dirs=/var/run/netns"
            - "--no-mount=true"
            - "--report-peers=workload"
            - "--run-dir=/run/latch"
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          resources:
            requests:
              cpu: 50m
              memory: 128Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities: {drop: [ALL], add: [DAC_OVERRIDE, NET_ADMIN, NET_RAW, SYS_ADMIN, SYS_PTRACE]}
            seLinuxOptions: {type: spc_t}
            appArmorProfile: {type: Unconfined}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: cni-conf, mountPath: "/etc/cni/net.d", readOnly: true}
            - {name: cni-bin, mountPath: "/opt/cni/bin", readOnly: true}
            - {name: tun, mountPath: /dev/net}
            - {name: netns-0, mountPath: "/var/run/netns", mountPropagation: HostToContainer}
        - name: mount
          image: "localhost/latch:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [latchd, mount]
          args: ["--bpf-dir=/sys/fs/bpf/latch"]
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
            capabilities: {drop: [ALL], add: [SYS_ADMIN, SYS_CHROOT, SYS_PTRACE]}
            seLinuxOptions: {type: spc_t}
            appArmorProfile: {type: Unconfined}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: bpffs, mountPath: "/sys/fs/bpf"}
      containers:
        - name: latchd
          image: "localhost/latch:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [latchd]
          args:
            - "--hub=latch-hub.kube-system.svc:9848"
            - "--hub-token-file=/var/secrets/latch-hub/token"
            - "--node-name=$(NODE_NAME)"
            - "--bpf-dir=/sys/fs/bpf/latch"
            - "--log-level=info"
            - "--metrics-address=127.0.0.1:9847"
            - "--netns-dirs=/var/run/netns"
            - "--no-mount=true"
            - "--report-peers=workload"
            - "--run-dir=/run/latch"
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          ports:
            - {name: metrics, containerPort: 9847}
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
          resources:
            requests:
              cpu: 50m
              memory: 128Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities: {drop: [ALL], add: [NET_ADMIN, NET_RAW, SYS_ADMIN, SYS_PTRACE]}
            seLinuxOptions: {type: spc_t}
            appArmorProfile: {type: Unconfined}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: run, mountPath: "/run/latch"}
            - {name: bpffs, mountPath: "/sys/fs/bpf", mountPropagation: HostToContainer}
            - {name: tun, mountPath: /dev/net}
            - {name: netns-0, mountPath: "/var/run/netns", mountPropagation: HostToContainer}
            - {name: hub-token, mountPath: /var/secrets/latch-hub, readOnly: true}
        - name: installer
          image: "localhost/latch:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [latch-install, keep]
          args:
            - "--node-name=$(NODE_NAME)"
            - "--conf-dir=/etc/cni/net.d"
            - "--bin-dir=/opt/cni/bin"
            - "--run-dir=/run/latch"
            - "--drop-in=true"
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          readinessProbe:
            exec:
              command:
                - latch-install
                - check
                - "--conf-dir=/etc/cni/net.d"
                - "--bin-dir=/opt/cni/bin"
                - "--run-dir=/run/latch"
                - "--drop-in=true"
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 1
          startupProbe:
            exec:
              command:
                - latch-install
                - check
                - "--conf-dir=/etc/cni/net.d"
                - "--bin-dir=/opt/cni/bin"
                - "--run-dir=/run/latch"
                - "--drop-in=true"
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 300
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
            capabilities: {drop: [ALL], add: [CHOWN, DAC_OVERRIDE, FOWNER, LEASE]}
            seLinuxOptions: {type: spc_t}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: run, mountPath: "/run/latch", readOnly: true}
            - {name: cni-conf, mountPath: "/etc/cni/net.d"}
            - {name: cni-bin, mountPath: "/opt/cni/bin"}
      volumes:
        - name: cni-conf
          hostPath: {path: "/etc/cni/net.d", type: DirectoryOrCreate}
        - name: cni-bin
          hostPath: {path: "/opt/cni/bin", type: DirectoryOrCreate}
        - name: bpffs
          hostPath: {path: "/sys/fs/bpf", type: DirectoryOrCreate}
        # The directory, so that a node without the device can still run the pod.
        - name: tun
          hostPath: {path: /dev/net, type: DirectoryOrCreate}
        - name: netns-0
          hostPath: {path: "/var/run/netns", type: DirectoryOrCreate}
        - name: run
          hostPath: {path: "/run/latch", type: DirectoryOrCreate}
        # The API server does not accept this token, so the hub cannot act as a daemon.
        - name: hub-token
          projected:
            sources:
              - serviceAccountToken: {audience: latch-hub, path: token}

---
# Source: latch/templates/hub.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: latch-hub
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: latch-hub
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      app.kubernetes.io/name: latch-hub
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: latch
        app.kubernetes.io/name: latch-hub
        app.kubernetes.io/part-of: latch
        app.kubernetes.io/version: 0.1.0
    spec:
      hostNetwork: true
      enableServiceLinks: false
      priorityClassName: "system-node-critical"
      imagePullSecrets: []
      nodeSelector:
        kubernetes.io/os: linux
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: topology.kubernetes.io/zone
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: latch-hub
      tolerations:
        - {key: node-role.kubernetes.io/control-plane, operator: Exists}
        - {key: CriticalAddonsOnly, operator: Exists}
        - {key: latch/not-ready, operator: Exists}
        - {key: startup-taint.cluster-autoscaler.kubernetes.io/latch-not-ready, operator: Exists}
        - {key: readiness.k8s.io/latch-not-ready, operator: Exists}
        # It starts before the pod network does.
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoSchedule}
        - {key: node.kubernetes.io/network-unavailable, operator: Exists, effect: NoSchedule}
        - {key: node.cloudprovider.kubernetes.io/uninitialized, operator: Exists, effect: NoSchedule}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 120}
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 120}
      serviceAccountName: latch-hub
      containers:
        - name: hub
          image: "localhost/latch:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [latch-hub]
          args:
            - "--namespace=kube-system"
            - "--listen=:9848"
            - "--advertise-host=$(POD_IP)"
            - "--metrics-address=127.0.0.1:9849"
            - "--taint-after=2m"
            - "--taint-max-percent=10"
            - "--report-max-bytes=16000"
            - "--report-peers=workload"
            - "--report-retention=720h"
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: grpc, containerPort: 9848}
            - {name: metrics, containerPort: 9849}
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: metrics, path: /healthz}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: metrics, path: /readyz}
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 100m
              memory: 128Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities: {drop: [ALL]}
            runAsNonRoot: true
            runAsUser: 65534
          terminationMessagePolicy: FallbackToLogsOnError
---
# Source: latch/templates/admission.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: latch
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [pods/status, nodes]
  matchConditions:
    - name: from-latch
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:latch'
  variables:
    # The API server puts a pod's node in its token.
    - name: caller
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    - name: isPod
      expression: request.resource.resource == 'pods'
    - name: after
      expression: dyn(object)
    - name: before
      expression: dyn(oldObject)
    - name: annotations
      expression: "[variables.before, variables.after].map(o, o.metadata.?annotations.orValue({}))"
  validations:
    - message: Latch may write only to its own node and to that node's pods
      reason: Forbidden
      expression: >-
        variables.caller != '' &&
        variables.caller == (variables.isPod ? variables.before.spec.?nodeName.orValue('') : request.name)
    - message: Latch may not make this change to metadata
      reason: Forbidden
      expression: >-
        [variables.before, variables.after].all(o, o.metadata.all(k,
          k == 'managedFields' || !variables.isPod && k == 'annotations' ||
          k in variables.before.metadata && k in variables.after.metadata &&
          variables.before.metadata[k] == variables.after.metadata[k]))
    - message: Latch may not make this change to spec
      reason: Forbidden
      expression: >-
        [variables.before, variables.after].all(o, o.spec.all(k,
          !variables.isPod && k == 'taints' ||
          k in variables.before.spec && k in variables.after.spec &&
          variables.before.spec[k] == variables.after.spec[k]))
    - message: Latch may not make this change to status
      reason: Forbidden
      expression: >-
        [variables.before, variables.after].all(o, o.status.all(k,
          variables.isPod && k == 'conditions' ||
          k in variables.before.status && k in variables.after.status &&
          variables.before.status[k] == variables.after.status[k]))
    - message: Latch may write no condition but latch/Enforced
      reason: Forbidden
      expression: >-
        !variables.isPod ||
        variables.after.status.?conditions.orValue([]).filter(c, c.type != 'latch/Enforced') ==
        variables.before.status.?conditions.orValue([]).filter(c, c.type != 'latch/Enforced')
    - message: Latch may write no annotation but latch/addresses
      reason: Forbidden
      expression: >-
        variables.annotations.all(a, a.all(k,
          k == 'latch/addresses' || variables.annotations.all(b, k in b && b[k] == a[k])))
    # Every daemon is told of every node, and reads at most 64 addresses of each.
    - message: Latch's annotation is too long
      reason: Forbidden
      expression: >-
        variables.annotations[1].all(k, k != 'latch/addresses' || size(variables.annotations[1][k]) <= 2560) ||
        variables.annotations[0] == variables.annotations[1]
    - message: Latch may only remove the taints latch/not-ready, startup-taint.cluster-autoscaler.kubernetes.io/latch-not-ready, readiness.k8s.io/latch-not-ready
      reason: Forbidden
      expression: >-
        variables.isPod ||
        variables.after.spec.?taints.orValue([]) ==
        variables.before.spec.?taints.orValue([]).filter(t,
          !(t.key in ['latch/not-ready', 'startup-taint.cluster-autoscaler.kubernetes.io/latch-not-ready', 'readiness.k8s.io/latch-not-ready']) ||
          t in variables.after.spec.?taints.orValue([]))
---
# Source: latch/templates/networks.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: latch-pod-networks
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [pods]
  matchConditions:
    - name: has-a-sandbox
      expression: "!object.spec.?hostNetwork.orValue(false)"
  variables:
    - name: network
      expression: object.metadata.?annotations[?'v1.multus-cni.io/default-network'].orValue('')
  validations:
    - message: Latch cannot enforce policy on another default network, unless latchd.networksOutsidePolicy lists it; write it as NAMESPACE/NAME
      reason: Forbidden
      expression: >-
        request.operation != 'CREATE' || variables.network == '' ||
        (variables.network.contains('/') ? '' : 'kube-system/') + variables.network in []
    - message: Latch cannot check the further networks of a pod that asks for another default network
      reason: Forbidden
      expression: >-
        request.operation != 'CREATE' || variables.network == '' ||
        object.metadata.?annotations[?'k8s.v1.cni.cncf.io/networks'].orValue('') == ''
    - message: Latch does not let a pod change the networks that it asks Multus for
      reason: Forbidden
      expression: >-
        request.operation != 'UPDATE' ||
        ['k8s.v1.cni.cncf.io/networks', 'v1.multus-cni.io/default-network'].all(k,
          object.metadata.?annotations[?k].orValue('') == oldObject.metadata.?annotations[?k].orValue(''))
---
# Source: latch/templates/taint.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: latch-taint
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: from-the-hub
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:latch-hub'
  variables:
    - name: both
      expression: "[dyn(oldObject), dyn(object)]"
    - name: others
      expression: >-
        variables.both.map(o, o.spec.?taints.orValue([]).filter(t,
          !(t.key in ['latch/not-ready', 'startup-taint.cluster-autoscaler.kubernetes.io/latch-not-ready', 'readiness.k8s.io/latch-not-ready'] && t.effect == 'NoSchedule' && t.?value.orValue('') in ['new-node', 'daemon-away'])))
  validations:
    - message: The hub may change nothing of a node but its own taint
      reason: Forbidden
      expression: >-
        variables.others[0] == variables.others[1] &&
        variables.both.all(a, a.metadata.all(k, k == 'managedFields' || variables.both.all(b, k in b.metadata && b.metadata[k] == a.metadata[k]))) &&
        variables.both.all(a, a.spec.all(k, k == 'taints' || variables.both.all(b, k in b.spec && b.spec[k] == a.spec[k])))
---
# Source: latch/templates/admission.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: latch
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: latch
  validationActions: [Deny]

---
# Source: latch/templates/networks.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: latch-pod-networks
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: latch-pod-networks
  validationActions: [Deny]

---
# Source: latch/templates/taint.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: latch-taint
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: latch-taint
  validationActions: [Deny]
