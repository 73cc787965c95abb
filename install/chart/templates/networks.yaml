{{- /*
Multus does not run Latch's plugin for a pod that asks for another default network, so only
the API server can refuse that pod. And latchd must read the annotations that Multus read.
*/}}
{{- if and .Values.admissionPolicy.enabled .Values.admissionPolicy.podNetworks (not .Values.preflight.only) -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: latch-pod-networks
  labels:
    {{- include "latch.labels" . | nindent 4 }}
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
        (variables.network.contains('/') ? '' : 'kube-system/') + variables.network in {{ toJson .Values.latchd.networksOutsidePolicy }}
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
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: latch-pod-networks
  labels:
    {{- include "latch.labels" . | nindent 4 }}
spec:
  policyName: latch-pod-networks
  validationActions: [Deny]
{{- end }}
