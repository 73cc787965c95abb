# A cluster under flannel's VXLAN, as kubectl would print it.
- apiVersion: v1
  kind: Node
  metadata: {name: a, labels: {topology.kubernetes.io/zone: east}, annotations: &vxlan {flannel.alpha.coreos.com/backend-type: vxlan}}
  spec: {podCIDR: 10.244.1.0/24}
  status: {addresses: [{type: InternalIP, address: 192.0.2.1}]}
- apiVersion: v1
  kind: Node
  metadata: {name: b, labels: {topology.kubernetes.io/zone: west}, annotations: *vxlan}
  spec: {podCIDR: 10.244.2.0/24}
  status: {addresses: [{type: InternalIP, address: 192.0.2.2}]}
- {apiVersion: v1, kind: Node, metadata: {name: plain}, spec: {podCIDR: 10.244.3.0/24}, status: {addresses: [{type: InternalIP, address: 192.0.2.3}]}}

- {apiVersion: v1, kind: Pod, metadata: {name: web, namespace: shop, labels: {app: web}}, spec: {nodeName: a}, status: {podIP: 10.244.1.10}}
- {apiVersion: v1, kind: Pod, metadata: {name: batch, namespace: shop, labels: {app: batch}}, spec: {nodeName: a}, status: {podIP: 10.244.1.11}}
- apiVersion: v1
  kind: Pod
  metadata: {name: api-1, namespace: shop, labels: {app: api, track: stable}, ownerReferences: &api [{kind: Rollout, name: api, controller: true}]}
  spec: {nodeName: a, containers: [ports: [{name: http, containerPort: 9000, hostPort: 8080}]]}
  status: {podIP: 10.244.1.20}
- apiVersion: v1
  kind: Pod
  metadata: {name: api-2, namespace: shop, labels: {app: api, track: canary}, ownerReferences: *api}
  spec: {nodeName: b, containers: [ports: [{name: http, containerPort: 9001}]]}
  status: {podIP: 10.244.2.20}
- {apiVersion: v1, kind: Pod, metadata: {name: dns, namespace: kube-system, labels: {k8s-app: kube-dns}}, spec: {nodeName: b}, status: {podIP: 10.244.2.53}}
- {apiVersion: apps/v1, kind: StatefulSet, metadata: {name: db, namespace: data}, spec: {replicas: 2, template: {metadata: {labels: {app: db}}}}}
- {apiVersion: apps/v1, kind: Deployment, metadata: {name: cache, namespace: data}, spec: {template: {metadata: {labels: {app: cache}}}}}
- {apiVersion: apps/v1, kind: DaemonSet, metadata: {name: agent, namespace: ops}, spec: {template: {metadata: {labels: {app: web}}, spec: {hostNetwork: true}}}}

- {apiVersion: v1, kind: Service, metadata: {name: kubernetes}, spec: {clusterIP: 10.96.0.1, ports: [{name: https, port: 443}]}}
- apiVersion: discovery.k8s.io/v1
  kind: EndpointSlice
  metadata: {name: kubernetes, labels: {kubernetes.io/service-name: kubernetes}}
  ports: [{name: https, port: 6443}]
  endpoints: [addresses: [192.0.2.2]]
- {apiVersion: v1, kind: Service, metadata: {name: kube-dns, namespace: kube-system}, spec: {selector: {k8s-app: kube-dns}, ports: [{port: 53, protocol: UDP}]}}
- apiVersion: v1
  kind: Service
  metadata: {name: api, namespace: shop}
  spec: {selector: {app: api}, clusterIP: 10.96.0.20, ports: [{name: www, port: 80, targetPort: http, nodePort: 30080}]}
- apiVersion: v1
  kind: Service
  metadata: {name: stable, namespace: shop}
  spec: {selector: {track: stable}, clusterIP: 10.96.0.21, ports: [{port: 80, targetPort: 9000, nodePort: 30081}]}
  status: {loadBalancer: {ingress: [ip: 198.51.100.81]}}
- apiVersion: v1
  kind: Service
  metadata: {name: local, namespace: shop}
  spec: {selector: {track: stable}, internalTrafficPolicy: Local, externalTrafficPolicy: Local, ports: [{port: 80, targetPort: 9000, nodePort: 30082}]}
  status: {loadBalancer: {ingress: [ip: 198.51.100.82]}}
- {apiVersion: v1, kind: Service, metadata: {name: zonal, namespace: shop}, spec: {selector: {app: api}, ports: [port: 80]}}
- apiVersion: discovery.k8s.io/v1
  kind: EndpointSlice
  metadata: {name: zonal, namespace: shop, labels: {kubernetes.io/service-name: zonal}}
  ports: [port: 9000]
  endpoints: [{addresses: [10.244.1.20], hints: {forZones: [name: east]}}, {addresses: [10.244.2.20], hints: {forZones: [name: west]}}]
- {apiVersion: v1, kind: Service, metadata: {name: draining, namespace: shop}, spec: {selector: {app: api}, ports: [port: 80]}}
- apiVersion: discovery.k8s.io/v1
  kind: EndpointSlice
  metadata: {name: draining, namespace: shop, labels: {kubernetes.io/service-name: draining}}
  ports: [port: 9000]
  endpoints:
    - {addresses: [10.244.1.20], conditions: {ready: false, serving: true, terminating: true}}
    - {addresses: [10.244.2.20], conditions: {ready: false, serving: false}}
- {apiVersion: v1, kind: Service, metadata: {name: empty, namespace: shop}, spec: {selector: {app: gone}, ports: [port: 80]}}
- {apiVersion: v1, kind: Service, metadata: {name: db, namespace: data}, spec: {selector: {app: db}, clusterIP: None, ports: [{name: sql, port: 80, targetPort: 5432}]}}
- {apiVersion: v1, kind: Service, metadata: {name: cache, namespace: data}, spec: {selector: {app: cache}, ports: [{port: 6379, nodePort: 30379}]}}
- {apiVersion: v1, kind: Service, metadata: {name: pay, namespace: shop}, spec: {type: ExternalName, externalName: pay.example.com}}
- {apiVersion: v1, kind: Service, metadata: {name: old, namespace: shop}, spec: {type: ExternalName, externalName: stable.shop.svc.cluster.local}}
- {apiVersion: v1, kind: Service, metadata: {name: loop, namespace: shop}, spec: {type: ExternalName, externalName: loop.shop.svc.cluster.local}}

- apiVersion: networking.k8s.io/v1
  kind: NetworkPolicy
  metadata: {name: web, namespace: shop}
  spec:
    podSelector: {matchLabels: {app: web}}
    policyTypes: [Egress]
    egress:
      - {to: [ipBlock: {cidr: 10.96.0.1/32}], ports: [port: 443]}
      - to: [namespaceSelector: {}]
      - {to: [ipBlock: {cidr: 192.0.2.0/24}], ports: [port: 30081]}
      - {to: [ipBlock: {cidr: 0.0.0.0/0, except: [10.0.0.0/8, 192.168.0.0/16, 169.254.169.254/32]}], ports: [port: 8443]}
      - {to: [ipBlock: {cidr: 203.0.113.0/24}], ports: [port: 22]}
- apiVersion: networking.k8s.io/v1
  kind: NetworkPolicy
  metadata: {name: batch, namespace: shop}
  spec: {podSelector: {matchLabels: {app: batch}}, policyTypes: [Egress], egress: [to: [podSelector: {}]]}
- apiVersion: networking.k8s.io/v1
  kind: NetworkPolicy
  metadata: {name: api, namespace: shop}
  spec:
    podSelector: {matchLabels: {app: api}}
    ingress:
      - {from: [podSelector: {}, ipBlock: {cidr: 203.0.113.0/24}], ports: [port: 9000]}
      - {from: [ipBlock: {cidr: 192.0.2.0/24}], ports: [port: 9100]}
      - {from: [ipBlock: {cidr: 10.244.2.0/32}], ports: [port: 9200]}
- apiVersion: networking.k8s.io/v1
  kind: NetworkPolicy
  metadata: {name: closed, namespace: data}
  spec: {podSelector: {}}
- apiVersion: networking.k8s.io/v1
  kind: NetworkPolicy
  metadata: {name: primary, namespace: data}
  spec:
    podSelector: {matchLabels: {statefulset.kubernetes.io/pod-name: db-0}}
    ingress: [{from: [{namespaceSelector: {}, podSelector: {matchLabels: {app: web}}}], ports: [port: 5432]}]
- apiVersion: networking.k8s.io/v1
  kind: NetworkPolicy
  metadata: {name: cache, namespace: data}
  spec: {podSelector: {matchLabels: {app: cache}}, ingress: [from: [ipBlock: {cidr: 203.0.113.0/24}]]}
- apiVersion: policy.networking.k8s.io/v1beta1
  kind: ClusterNetworkPolicy
  metadata: {name: pay}
  spec: {tier: Admin, priority: 1, subject: {namespaces: {}}, egress: [{action: Accept, to: [domainNames: [pay.example.com]]}]}
- apiVersion: policy.networking.k8s.io/v1beta1
  kind: ClusterNetworkPolicy
  metadata: {name: no-system}
  spec:
    tier: Admin
    priority: 2
    subject: {namespaces: {}}
    ingress: [{action: Deny, from: [namespaces: {matchLabels: {kubernetes.io/metadata.name: kube-system}}]}]
