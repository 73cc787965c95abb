{{- /* Unlike the CRDs of policies, this one goes with the release, and takes every report with it. */}}
{{- if include "latch.hubEnabled" . -}}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: trafficreports.latch-policy.github.io
  labels:
    {{- include "latch.labels" . | nindent 4 }}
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
                  {{- range list "from" "to" }}
                  {{ . }}:
                    description: A workload, a node or an outside address. A star is a name that is hidden, unknown or one of several.
                    type: object
                    properties:
                      namespace: {type: string}
                      workload: {type: string}
                      node: {type: string}
                      address: {type: string}
                  {{- end }}
                  service: {type: string, description: The Service that was last dialled.}
                  domain: {type: string, description: The name that the source resolved.}
                  protocol: {type: string}
                  port: {type: integer}
                  endPort: {type: integer, description: Set for a scan of some ports from port to endPort.}
                  verdict: {type: string, enum: [allow, audit, deny, cut]}
                  {{- range list "egress" "ingress" }}
                  {{ . }}:
                    description: The latest decision for this side, with the rule that matched or the policies that isolate the pod.
                    type: object
                    properties:
                      verdict: {type: string, enum: [allow, audit, deny, cut]}
                      policy: {type: string}
                      rule: {type: integer}
                      isolatedBy: {type: array, items: {type: string}}
                  {{- end }}
                  firstSeen: {type: string, format: date-time}
                  lastSeen: {type: string, format: date-time}
                  count: {type: integer, description: An approximate number of connections.}
{{- end }}
