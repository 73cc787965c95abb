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
    resources: [pods, namespaces]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies]
    verbs: [list, watch]
  # To report that these are not enforced.
  - apiGroups: [policy.networking.k8s.io]
    resources: [adminnetworkpolicies, baselineadminnetworkpolicies]
    verbs: [list]
  # To report a pod's state, and policies or labels that are not enforced as written.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # The pod condition, the start-up taint and the node's addresses. The admission policy narrows each.
  - apiGroups: [""]
    resources: [pods/status, nodes]
    verbs: [patch]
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
            - "--node-name=$(NODE_NAME)"
            - "--bpf-dir=/sys/fs/bpf/latch"
            - "--log-level=info"
            - "--metrics-address=127.0.0.1:9847"
            - "--netns-dirs=/var/run/netns"
            - "--no-mount=true"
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
    # Every daemon watches every node, and reads at most 64 addresses of each.
    - message: Latch's annotation is too long
      reason: Forbidden
      expression: >-
        variables.annotations[1].all(k, k != 'latch/addresses' || size(variables.annotations[1][k]) <= 2560) ||
        variables.annotations[0] == variables.annotations[1]
    - message: Latch may only remove the taints latch/not-ready and startup-taint.cluster-autoscaler.kubernetes.io/latch-not-ready
      reason: Forbidden
      expression: >-
        variables.isPod ||
        variables.after.spec.?taints.orValue([]) == variables.before.spec.?taints.orValue([]) ||
        variables.after.spec.?taints.orValue([]) ==
        variables.before.spec.?taints.orValue([]).filter(t,
          !(t.key in ['latch/not-ready', 'startup-taint.cluster-autoscaler.kubernetes.io/latch-not-ready']))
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
