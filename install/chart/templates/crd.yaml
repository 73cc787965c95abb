{{- if .Values.clusterNetworkPolicy.installCRD }}
{{- /* Its validation rules use CEL's CIDR library. */}}
{{- if semverCompare "<1.31.0-0" .Capabilities.KubeVersion.Version }}
{{- fail (printf "the ClusterNetworkPolicy CRD needs Kubernetes 1.31, not %s: set clusterNetworkPolicy.installCRD=false" .Capabilities.KubeVersion.Version) }}
{{- end }}
{{- $crd := .Files.Get "files/clusternetworkpolicies.yaml" | required "clusterNetworkPolicy.installCRD needs the CRD, which `make chart` adds to the chart" | fromYaml }}
{{- /* Deleting a CRD deletes its objects. */}}
{{- $_ := set $crd.metadata.annotations "helm.sh/resource-policy" "keep" }}
{{- pick $crd "apiVersion" "kind" "metadata" "spec" | toYaml }}
{{- end }}
