{{/* Short enough for the longest suffix. */}}
{{- define "toolyard.name" -}}
{{- ternary .Release.Name (printf "%s-toolyard" .Release.Name) (contains "toolyard" .Release.Name) | trunc 42 | trimSuffix "-" -}}
{{- end }}

{{- define "toolyard.workspaces" -}}
{{- $name := .Values.workspaces.namespace | default (printf "%s-workspaces" (.Release.Namespace | trunc 52)) -}}
{{- if eq $name .Release.Namespace }}{{ fail "workspaces.namespace must not be the release's: whoever can make pods in a namespace can read its secrets" }}{{ end -}}
{{- $name -}}
{{- end }}

{{- define "toolyard.image" -}}
{{ required "set image.repository to where you pushed the image of deploy/images/toolyard.Dockerfile" .Values.image.repository }}:{{ include "toolyard.text" (.Values.image.tag | default .Chart.AppVersion) }}
{{- end }}

{{- define "toolyard.secret" -}}
{{ .Values.existingSecret | default (include "toolyard.name" .) }}
{{- end }}

{{/* Helm reads every number as a float, and would print a large one with an exponent. */}}
{{- define "toolyard.text" -}}
{{- if kindIs "string" . }}{{ . }}{{ else if kindIs "slice" . }}{{ join "," . }}{{ else }}{{ toJson . }}{{ end -}}
{{- end }}

{{/* These take (list $ COMPONENT). */}}
{{- define "toolyard.selector" -}}
app.kubernetes.io/name: toolyard
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- with last . }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end }}

{{- define "toolyard.metadata" -}}
name: {{ include "toolyard.name" (first .) }}{{ with last . }}-{{ . }}{{ end }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "toolyard.selector" . | nindent 2 }}
{{- end }}

{{/* What every pod has. It takes (list $ USER_ID), or (list $ GROUP_IDS USER_ID). */}}
{{- define "toolyard.pod" -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: {{ last . }}
  runAsGroup: {{ last . }}
  fsGroup: {{ last . }}
  {{- if eq (len .) 3 }}
  supplementalGroups: {{ index . 1 | toJson }}
  {{- end }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
{{- with (first .).Values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "toolyard.confined" -}}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
{{- end }}

{{/* It takes (list VARIABLE SECRET KEY). */}}
{{- define "toolyard.fromSecret" -}}
- name: {{ index . 0 }}
  valueFrom: { secretKeyRef: { name: {{ index . 1 | quote }}, key: {{ index . 2 }} } }
{{- end }}

{{- define "toolyard.databaseUrl" -}}
{{- if or .Values.postgres.urlSecret (not .Values.postgres.bundled) -}}
{{ include "toolyard.fromSecret" (list "DATABASE_URL" (required "with postgres.bundled off, set postgres.urlSecret" .Values.postgres.urlSecret) "url") }}
{{- else -}}
{{ include "toolyard.fromSecret" (list "PGPASSWORD" (include "toolyard.secret" .) "postgres-password") }}
- name: DATABASE_URL
  value: postgres://toolyard@{{ include "toolyard.name" . }}-postgres/toolyard
{{- end }}
{{- end }}

{{/* It takes (list $ VARIABLE USER), where USER is gateway, jobs, research, repos, bridge, site, vm or operator. */}}
{{- define "toolyard.natsUrl" -}}
{{- $root := index . 0 }}{{ $variable := index . 1 }}{{ $user := index . 2 -}}
{{- if or $root.Values.nats.urlsSecret (not $root.Values.nats.bundled) -}}
{{ include "toolyard.fromSecret" (list $variable (required "with nats.bundled off, set nats.urlsSecret" $root.Values.nats.urlsSecret) $user) }}
{{- else -}}
{{ include "toolyard.fromSecret" (list (printf "%s_PASSWORD" $variable) (include "toolyard.secret" $root) (printf "nats-%s-password" $user)) }}
- name: {{ $variable }}
  value: nats://{{ with get (dict "site" $root.Values.workspaces.site "vm" $root.Values.vm.site) $user }}site-{{ . }}{{ else }}{{ $user }}{{ end }}:$({{ $variable }}_PASSWORD)@{{ include "toolyard.name" $root }}-nats:4222
{{- end }}
{{- end }}

{{/* It takes (list $ COMPONENT). */}}
{{- define "toolyard.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "toolyard.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "toolyard.selector" . | nindent 6 }}
{{- end }}
