{{- $namespace := include "toolyard.workspaces" . | quote }}
{{- $name := include "toolyard.name" . }}
{{- if .Values.workspaces.createNamespace }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ $namespace }}
  labels: { pod-security.kubernetes.io/enforce: restricted }
  # It holds everyone's files.
  annotations: { helm.sh/resource-policy: keep }
{{- end }}
---
# A sandbox's only way out is its runner's tunnel, which comes in through the kubelet.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-deny-all
  namespace: {{ $namespace }}
  # Sandboxes can outlive the release.
  annotations: { helm.sh/resource-policy: keep }
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "toolyard.metadata" (list . "executor") | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: {{ $name }}-executor, namespace: {{ $namespace }} }
rules:
  - { apiGroups: [""], resources: [pods], verbs: [create, delete, get, list, watch] }
  - { apiGroups: [""], resources: [pods/exec], verbs: [create, get] }
  - { apiGroups: [""], resources: [persistentvolumeclaims], verbs: [create, delete, get, list] }
  - { apiGroups: [""], resources: [configmaps], verbs: [create, delete, get, list, patch] }
  - { apiGroups: [""], resources: [events], verbs: [list] }
  # Creating cannot be confined to a name.
  - { apiGroups: [""], resources: [secrets], verbs: [create] }
  - { apiGroups: [""], resources: [secrets], resourceNames: [toolyard-site], verbs: [get] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: {{ $name }}-executor, namespace: {{ $namespace }} }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-executor }
subjects: [{ kind: ServiceAccount, name: {{ $name }}-executor, namespace: {{ quote .Release.Namespace }} }]
{{- with .Values.workspaces.quota }}
---
apiVersion: v1
kind: ResourceQuota
metadata: { name: {{ $name }}, namespace: {{ $namespace }} }
spec:
  hard: {{ toJson . }}
{{- end }}
