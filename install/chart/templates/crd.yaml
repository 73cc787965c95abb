{{- if .Values.clusterNetworkPolicy.installCRD }}
{{- $crd := .Files.Get "files/clusternetworkpolicies.yaml" | required "clusterNetworkPolicy.installCRD needs the CRD, which `make chart` adds to the chart" | fromYaml }}
{{- /* Deleting a CRD deletes its objects. */}}
{{- $_ := set $crd.metadata.annotations "helm.sh/resource-policy" "keep" }}
{{- pick $crd "apiVersion" "kind" "metadata" "spec" | toYaml }}
{{- end }}
