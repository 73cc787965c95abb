# Nothing enters or leaves a pod of the shop unless a policy below allows it.
# Replies need no rule.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  namespace: shop
  name: default-deny
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
---
# Every pod may query the cluster's DNS.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  namespace: shop
  name: dns
spec:
  podSelector: {}
  policyTypes: [Egress]
  egress:
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kube-system}
          podSelector:
            matchLabels: {k8s-app: kube-dns}
      ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
---
# Anyone may connect to web, and web may call the api.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  namespace: shop
  name: web
spec:
  podSelector:
    matchLabels: {app: web}
  ingress:
    - ports: [{port: http}]
  egress:
    - to:
        - podSelector:
            matchLabels: {app: api}
      ports: [{port: http}]
---
# The api serves web. It may use the database, and the payment service's network.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  namespace: shop
  name: api
spec:
  podSelector:
    matchLabels: {app: api}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: web}
      ports: [{port: http}]
  egress:
    - to:
        - podSelector:
            matchLabels: {app: db}
      ports: [{port: sql}]
    - to:
        - ipBlock: {cidr: 203.0.113.0/24}
        - ipBlock: {cidr: "2001:db8:113::/48"}
      ports: [{port: 443}]
---
# The database serves the api, and nobody else.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  namespace: shop
  name: db
spec:
  podSelector:
    matchLabels: {app: db}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: api}
      ports: [{port: sql}]
