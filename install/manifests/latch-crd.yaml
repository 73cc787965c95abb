---
# Source: latch/templates/latchnetworkpolicy.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: latchnetworkpolicies.latch-policy.github.io
  labels:
    app.kubernetes.io/instance: "latch"
    app.kubernetes.io/part-of: latch
    app.kubernetes.io/version: "0.1.0"
  annotations:
    # Deleting a CRD deletes its objects.
    helm.sh/resource-policy: keep
spec:
  group: latch-policy.github.io
  scope: Namespaced
  names: {kind: LatchNetworkPolicy, listKind: LatchNetworkPolicyList, plural: latchnetworkpolicies, singular: latchnetworkpolicy, shortNames: [lnp]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Enforced, type: string, jsonPath: '.status.conditions[?(@.type=="Enforced")].status'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: A NetworkPolicy whose peers may also be domain names, Services and nodes.
          type: object
          properties:
            spec:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              properties:
                podSelector:
                  type: object
                  x-kubernetes-map-type: atomic
                  x-kubernetes-preserve-unknown-fields: true
                  properties:
                    matchLabels:
                      type: object
                      additionalProperties: {type: string, maxLength: 63, pattern: '^(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])?$'}
                    matchExpressions:
                      type: array
                      items:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        required: [key, operator]
                        properties:
                          key: {type: string}
                          operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                          values: {type: array, items: {type: string}}
                policyTypes: {type: array, maxItems: 2, items: {type: string, enum: [Ingress, Egress]}}
                ingress:
                  type: array
                  maxItems: 1000
                  items:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      ports:
                        description: Empty means all. Beside a service, these narrow its target ports.
                        type: array
                        maxItems: 500
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          x-kubernetes-validations:
                            - rule: "!has(self.endPort) || has(self.port) && type(self.port) == int && self.port <= self.endPort"
                              message: endPort needs a port that is a number, and no greater
                          properties:
                            protocol: {type: string, enum: [TCP, UDP, SCTP], default: TCP}
                            port: {x-kubernetes-int-or-string: true, minimum: 1, maximum: 65535, maxLength: 15, pattern: '^([a-z0-9]+-)*[0-9]*[a-z][a-z0-9]*(-[a-z0-9]+)*$'}
                            endPort: {type: integer, minimum: 1, maximum: 65535}
                      from:
                        description: Empty means all.
                        type: array
                        maxItems: 500
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          x-kubernetes-validations:
                            - rule: >-
                                (has(self.podSelector) || has(self.namespaceSelector) ? 1 : 0) + (has(self.ipBlock) ? 1 : 0) + (has(self.nodeSelector) ? 1 : 0) == 1
                              message: a peer must have exactly one of nodeSelector, ipBlock, or podSelector and namespaceSelector
                          properties:
                            podSelector:
                              type: object
                              x-kubernetes-map-type: atomic
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                matchLabels:
                                  type: object
                                  additionalProperties: {type: string, maxLength: 63, pattern: '^(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])?$'}
                                matchExpressions:
                                  type: array
                                  items:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    required: [key, operator]
                                    properties:
                                      key: {type: string}
                                      operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                                      values: {type: array, items: {type: string}}
                            namespaceSelector:
                              type: object
                              x-kubernetes-map-type: atomic
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                matchLabels:
                                  type: object
                                  additionalProperties: {type: string, maxLength: 63, pattern: '^(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])?$'}
                                matchExpressions:
                                  type: array
                                  items:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    required: [key, operator]
                                    properties:
                                      key: {type: string}
                                      operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                                      values: {type: array, items: {type: string}}
                            nodeSelector:
                              type: object
                              x-kubernetes-map-type: atomic
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                matchLabels:
                                  type: object
                                  additionalProperties: {type: string, maxLength: 63, pattern: '^(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])?$'}
                                matchExpressions:
                                  type: array
                                  items:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    required: [key, operator]
                                    properties:
                                      key: {type: string}
                                      operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                                      values: {type: array, items: {type: string}}
                            ipBlock:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              required: [cidr]
                              properties:
                                cidr: {type: string, format: cidr}
                                except: {type: array, items: {type: string, format: cidr}}
                egress:
                  type: array
                  maxItems: 1000
                  items:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      ports:
                        description: Empty means all. Beside a service, these narrow its target ports.
                        type: array
                        maxItems: 500
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          x-kubernetes-validations:
                            - rule: "!has(self.endPort) || has(self.port) && type(self.port) == int && self.port <= self.endPort"
                              message: endPort needs a port that is a number, and no greater
                          properties:
                            protocol: {type: string, enum: [TCP, UDP, SCTP], default: TCP}
                            port: {x-kubernetes-int-or-string: true, minimum: 1, maximum: 65535, maxLength: 15, pattern: '^([a-z0-9]+-)*[0-9]*[a-z][a-z0-9]*(-[a-z0-9]+)*$'}
                            endPort: {type: integer, minimum: 1, maximum: 65535}
                      to:
                        description: Empty means all.
                        type: array
                        maxItems: 500
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          x-kubernetes-validations:
                            - rule: >-
                                (has(self.podSelector) || has(self.namespaceSelector) ? 1 : 0) + (has(self.ipBlock) ? 1 : 0) + (has(self.nodeSelector) ? 1 : 0) + (has(self.domainNames) ? 1 : 0) + (has(self.service) ? 1 : 0) == 1
                              message: a peer must have exactly one of domainNames, service, nodeSelector, ipBlock, or podSelector and namespaceSelector
                          properties:
                            podSelector:
                              type: object
                              x-kubernetes-map-type: atomic
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                matchLabels:
                                  type: object
                                  additionalProperties: {type: string, maxLength: 63, pattern: '^(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])?$'}
                                matchExpressions:
                                  type: array
                                  items:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    required: [key, operator]
                                    properties:
                                      key: {type: string}
                                      operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                                      values: {type: array, items: {type: string}}
                            namespaceSelector:
                              type: object
                              x-kubernetes-map-type: atomic
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                matchLabels:
                                  type: object
                                  additionalProperties: {type: string, maxLength: 63, pattern: '^(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])?$'}
                                matchExpressions:
                                  type: array
                                  items:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    required: [key, operator]
                                    properties:
                                      key: {type: string}
                                      operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                                      values: {type: array, items: {type: string}}
                            nodeSelector:
                              type: object
                              x-kubernetes-map-type: atomic
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                matchLabels:
                                  type: object
                                  additionalProperties: {type: string, maxLength: 63, pattern: '^(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])?$'}
                                matchExpressions:
                                  type: array
                                  items:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    required: [key, operator]
                                    properties:
                                      key: {type: string}
                                      operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                                      values: {type: array, items: {type: string}}
                            ipBlock:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              required: [cidr]
                              properties:
                                cidr: {type: string, format: cidr}
                                except: {type: array, items: {type: string, format: cidr}}
                            domainNames:
                              description: The addresses that the pod has resolved these names to. A leading "*." stands for one or more labels.
                              type: array
                              minItems: 1
                              maxItems: 100
                              items: {type: string, maxLength: 254, pattern: '^(\*\.)?([a-zA-Z0-9_]([-a-zA-Z0-9_]*[a-zA-Z0-9])?\.)+[a-zA-Z0-9]([-a-zA-Z0-9_]*[a-zA-Z0-9])?\.?$'}
                            service:
                              description: A Service's backends, on their target ports.
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              required: [name]
                              properties:
                                namespace: {type: string, maxLength: 63, pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?$', description: By default the policy's.}
                                name: {type: string, maxLength: 63, pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?$'}
            status:
              type: object
              properties:
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string}
                      observedGeneration: {type: integer}
                      lastTransitionTime: {type: string, format: date-time}
                      reason: {type: string}
                      message: {type: string}
