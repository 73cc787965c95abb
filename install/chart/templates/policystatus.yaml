{{- /* Unlike the CRDs of policies, this one goes with the release, and takes its objects with it. */}}
{{- if include "latch.hubEnabled" . -}}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: policystatuses.latch-policy.github.io
  labels:
    {{- include "latch.labels" . | nindent 4 }}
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
{{- end }}
