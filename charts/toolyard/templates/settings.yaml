{{- $name := include "toolyard.name" . }}
{{- $given := dict }}
{{- range $key, $value := .Values.settings }}
{{- if has $key (list "AGENTBOX_MCP_TOKEN" "DATABASE_URL" "NATS_URL" "OTEL_EXPORTER_OTLP_HEADERS" "TOOLYARD_BRAVE_API_KEY" "TOOLYARD_BRIDGE_APP_KEY" "TOOLYARD_BRIDGE_TOKEN" "DEVBRIDGE_GITHUB_TOKEN" "TOOLYARD_GITHUB_CLIENT_ID" "TOOLYARD_GITHUB_CLIENT_SECRET" "TOOLYARD_OIDC_CLIENT_SECRET" "TOOLYARD_S3_SECRET_ACCESS_KEY" "TOOLYARD_SECRET_KEY" "TOOLYARD_TOKEN") }}
{{- fail (printf "settings.%s belongs in a secret; see secretSettings, jobs.secretSettings, research.secretSettings, bridge.secretSettings, extraEnv, existingSecret, postgres.urlSecret and nats.urlsSecret in values.yaml" $key) }}
{{- end }}
{{- $_ := set $given $key (include "toolyard.text" $value) }}
{{- end }}

{{- $service := printf "%s-gateway" $name }}
{{- $hosts := list $service (printf "%s.%s" $service .Release.Namespace) (printf "%s.%s.svc" $service .Release.Namespace) (printf "%s.%s.svc.cluster.local" $service .Release.Namespace) }}
{{- $_ := set $given "TOOLYARD_ALLOWED_HOSTS" (append $hosts (get $given "TOOLYARD_ALLOWED_HOSTS") | compact | join ",") }}

{{- $defaults := dict "TOOLYARD_LOG_FORMAT" "json" "TOOLYARD_LOG_RESERVE" "0" }}
{{- $_ := set $defaults "TOOLYARD_SNAPSHOT_STORE" (ternary "off" "/snapshots" (empty .Values.jobs.snapshotClaim)) }}
{{- if .Values.searxng.enabled }}
{{- $_ := set $defaults "TOOLYARD_SEARXNG_URL" (printf "http://%s-searxng:8080" $name) }}
{{- end }}
{{- if .Values.cloudflareTunnel.enabled }}
{{- $_ := set $defaults "TOOLYARD_CLIENT_ADDRESS_HEADER" "CF-Connecting-IP" }}
{{- else if .Values.ingress.enabled }}
{{- $_ := set $defaults "TOOLYARD_CLIENT_ADDRESS_HEADER" "X-Forwarded-For" }}
{{- end }}

{{- $fixed := dict
  "HOST" "0.0.0.0"
  "PORT" "8100"
  "PUBLIC_BASE_URL" .Values.publicUrl
  "TOOLYARD_HEALTH_LISTEN" "0.0.0.0:8101"
  "TOOLYARD_SHUTDOWN_DELAY" (printf "%ds" (int .Values.gateway.shutdownDelaySeconds))
  "MCP_EXEC_MAX_CONCURRENT" (toString (int .Values.executor.slots))
  "DEVBOX_RUNTIME_MODE" "kubernetes"
  "ENABLE_HOST_EXEC" "false"
  "TOOLYARD_RESEARCH" (toString .Values.research.enabled)
  "DEVBOX_IMAGE_NAME" (required "set workspaces.image to where you pushed the image of deploy/images/workspace.Dockerfile" .Values.workspaces.image)
  "TOOLYARD_RUNNER_IMAGE" (include "toolyard.image" .)
  "TOOLYARD_SITE" .Values.workspaces.site
  "TOOLYARD_KUBERNETES_NAMESPACE" (include "toolyard.workspaces" .)
  "TOOLYARD_KUBERNETES_PULL_SECRETS" (join "," .Values.workspaces.imagePullSecrets)
  "TOOLYARD_KUBERNETES_NETWORK_CHECK_TARGETS" (printf "%s:%d" $service (int .Values.service.port))
  "TOOLYARD_KUBERNETES_NETWORK_CHECK" (toString .Values.workspaces.networkCheck) }}
{{- range $key, $_ := $fixed }}
{{- if hasKey $given $key }}{{ fail (printf "settings.%s is set by the chart; look in values.yaml for the value that decides it" $key) }}{{ end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "toolyard.metadata" (list . "settings") | nindent 2 }}
data:
  {{- mergeOverwrite $defaults $given $fixed | toYaml | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "toolyard.metadata" (list . "config") | nindent 2 }}
data: {{ merge (dict "toolyard.toml" .Values.config) .Values.configFiles | toJson }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "toolyard.metadata" (list . "scripts") | nindent 2 }}
data:
  operator: {{ .Files.Get "files/operator.sh" | toJson }}
  helm-test: {{ .Files.Get "files/helm-test.sh" | toJson }}
