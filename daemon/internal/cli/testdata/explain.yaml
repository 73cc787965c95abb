{apiVersion: v1, kind: Namespace, metadata: {name: trial, labels: {latch-mode: audit}}}
---
apiVersion: v1
kind: Node
metadata: {name: a}
status: {addresses: [{type: InternalIP, address: 192.0.2.1}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: shop}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec: {containers: [{name: web, image: web}]}
---
apiVersion: v1
kind: Pod
metadata:
  name: db-0
  namespace: shop
  labels: {app: db}
  ownerReferences: [{apiVersion: apps/v1, kind: StatefulSet, name: db, uid: "1", controller: true}]
spec:
  nodeName: a
  containers: [{name: db, image: db, ports: [{name: sql, containerPort: 5432}]}]
status: {podIPs: [{ip: 10.0.0.2}, {ip: "fd00::2"}]}
---
apiVersion: v1
kind: Pod
metadata: {name: job, namespace: trial, labels: {app: job}}
spec: {nodeName: a, containers: [{name: job, image: job}]}
status: {podIPs: [{ip: 10.0.1.1}]}
---
apiVersion: v1
kind: Pod
metadata: {name: agent, namespace: shop, labels: {app: web}}
spec: {nodeName: b, hostNetwork: true, containers: [{name: agent, image: agent}]}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: db, namespace: shop}
spec:
  podSelector: {matchLabels: {app: db}}
  ingress:
    - from: [{podSelector: {matchLabels: {app: web}}}]
      ports: [{port: sql}]
    - from: [{ipBlock: {cidr: "fd00:1::/64", except: ["fd00:1::8/125"]}}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: no-egress, namespace: trial}
spec: {podSelector: {}, policyTypes: [Egress]}
---
apiVersion: policy.networking.k8s.io/v1beta1
kind: ClusterNetworkPolicy
metadata: {name: admin}
spec:
  tier: Admin
  priority: 10
  subject: {namespaces: {matchExpressions: [{key: latch-mode, operator: DoesNotExist}]}}
  egress:
    - {name: by-name, action: Accept, to: [{domainNames: ["*.example.com"]}]}
    - {name: "no\e[2Jexit\u009b", action: Deny, to: [{networks: [203.0.113.0/24]}, {nodes: {}}]}
    - {action: Pass, to: [{networks: [198.51.100.0/24]}]}
