{{- define "namespace" -}}
{{- with index . 0 -}}
apiVersion: v1
kind: Namespace
metadata:
  name: {{.Namespace}}
  labels:
    team: {{.Team}}
{{end}}
{{- range .}}
{{- template "workload" .}}
{{- if .Isolated}}{{template "policy" .}}{{end}}
{{- end}}
{{- end}}

{{- define "workload" -}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{.Name}}
  namespace: {{.Namespace}}
spec:
  replicas: 3
  selector:
    matchLabels:
      app.kubernetes.io/name: {{.Name}}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: {{.Name}}
        app.kubernetes.io/part-of: {{.Namespace}}
        app.kubernetes.io/version: v{{.Port}}
        tier: {{.Tier}}
    spec:
      containers:
        - name: main
          image: example.com/{{.Team}}/{{.Name}}:v{{.Port}}
          ports:
            - name: http
              containerPort: {{.Port}}
            - name: metrics
              containerPort: 9090
---
apiVersion: v1
kind: Service
metadata:
  name: {{.Name}}
  namespace: {{.Namespace}}
spec:
  selector:
    app.kubernetes.io/name: {{.Name}}
  ports:
    - port: 80
      targetPort: http
{{end}}

{{- define "peer"}}
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{.Namespace}}
          podSelector:
            matchLabels:
              app.kubernetes.io/name: {{.Name}}
{{- end}}

{{- define "policy" -}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{.Name}}
  namespace: {{.Namespace}}
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: {{.Name}}
  policyTypes: [Ingress, Egress]
  ingress:
{{- if .Callers}}
    - from:
{{- range .Callers}}{{template "peer" .}}{{end}}
      ports:
        - port: http
{{- end}}
{{- if .Admits}}
    - ports:
        - port: {{.Port}}
{{- if eq .Admits "namespace"}}
      from: [{podSelector: {}}]
{{- else if eq .Admits "team"}}
      from: [{namespaceSelector: {matchLabels: {team: {{.Team -}} }}}]
{{- else if eq .Admits "tier"}}
      from: [{namespaceSelector: {}, podSelector: {matchLabels: {tier: frontend}}}]
{{- else if eq .Admits "cluster"}}
      from: [{namespaceSelector: {}}]
{{- end}}
{{- end}}
  egress:
{{- range .Callees}}
    - to:
{{- template "peer" .}}
      ports:
        - port: {{.Port}}
{{- end}}
{{- /* The first policy forgets DNS. */}}
{{- if ne .Name "app-0"}}
    - to: [{namespaceSelector: {}, podSelector: {matchLabels: {k8s-app: kube-dns}}}]
      ports: [{port: 53, protocol: UDP}, {port: 53}]
{{- if eq .Reaches "namespace"}}
    - to: [{podSelector: {}}]
{{- else if eq .Reaches "internet"}}
    - to: [{ipBlock: {cidr: 0.0.0.0/0, except: [10.0.0.0/8]}}]
      ports: [{port: 443}]
{{- else if eq .Reaches "partner"}}
    - to: [{ipBlock: {cidr: 198.51.100.{{.Partner}}/32}}]
{{- else if eq .Reaches "anywhere"}}
    - ports: [{port: 1024, endPort: 65535}]
{{- end}}
{{- end}}
{{end}}

{{- define "platform" -}}
apiVersion: apps/v1
kind: Deployment
metadata: {name: coredns, namespace: kube-system}
spec:
  template:
    metadata: {labels: {k8s-app: kube-dns}}
    spec: {containers: [{name: main, image: coredns}]}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: prometheus, namespace: monitoring}
spec:
  replicas: 2
  template:
    metadata: {labels: {app: prometheus}}
    spec: {containers: [{name: main, image: prometheus}]}
---
apiVersion: policy.networking.k8s.io/v1alpha2
kind: ClusterNetworkPolicy
metadata: {name: platform}
spec:
  tier: Admin
  priority: 1
  subject: {namespaces: {}}
  ingress:
    - action: Accept
      from: [{namespaces: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
      protocols: [{destinationNamedPort: metrics}]
  egress:
    - action: Deny
      to: [{networks: [203.0.113.0/24]}]
---
apiVersion: policy.networking.k8s.io/v1alpha2
kind: ClusterNetworkPolicy
metadata: {name: data}
spec:
  tier: Baseline
  priority: 1
  subject: {pods: {namespaceSelector: {}, podSelector: {matchLabels: {tier: data}}}}
  ingress:
    - action: Deny
      from: [{pods: {namespaceSelector: {}, podSelector: {matchLabels: {tier: frontend}}}}]
{{end}}
