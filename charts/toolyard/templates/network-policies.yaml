{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $pods := dict }}
{{- range list "gateway" "jobs" "research" "repos" "bridge" "searxng" "executor" "vm" "migrate" "test" "tunnel" "postgres" "nats" }}
{{- $_ := set $pods . (dict "podSelector" (dict "matchLabels" (include "toolyard.selector" (list $ .) | fromYaml))) }}
{{- end }}

{{- /* What lies outside the release is allowed by port alone: plugins differ in whether an address block covers the
       API server or another pod. */}}
{{- $postgres := dict "to" (list $pods.postgres) "ports" (list (dict "port" 5432)) }}
{{- if .Values.postgres.urlSecret }}{{ $postgres = dict "ports" (list (dict "port" .Values.postgres.port)) }}{{ end }}
{{- $nats := dict "to" (list $pods.nats) "ports" (list (dict "port" 4222)) }}
{{- if .Values.nats.urlsSecret }}{{ $nats = dict "ports" (list (dict "port" .Values.nats.port)) }}{{ end }}
{{- $gateway := dict "to" (list $pods.gateway) "ports" (list (dict "port" 8100)) }}
{{- $https := dict "ports" (list (dict "port" 443)) }}
{{- $web := dict "ports" (list (dict "port" 80) (dict "port" 443)) }}
{{- $apiAndWeb := dict "ports" (list (dict "port" 80) (dict "port" 443) (dict "port" 6443) (dict "port" 8443)) }}
{{- $cloudflare := dict "ports" (list (dict "port" 7844) (dict "port" 7844 "protocol" "UDP")) }}
{{- $more := $policy.extraEgress }}
{{- $variables := deepCopy .Values.settings }}
{{- range .Values.extraEnv }}{{ if .value }}{{ $_ := set $variables .name .value }}{{ end }}{{ end }}
{{- with get $variables "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT" | default (get $variables "OTEL_EXPORTER_OTLP_ENDPOINT") }}
{{- /* $(HOST_IP) and the like are no host names. */}}
{{- $url := urlParse (regexReplaceAll "[$][(][^)]*[)]" . "variable") }}
{{- $port := regexFind ":[0-9]+$" $url.host | trimPrefix ":" | default (ternary "443" "80" (eq $url.scheme "https")) }}
{{- $more = append $more (dict "ports" (list (dict "port" (int $port)))) }}
{{- end }}

{{- $s3 := list }}
{{- if hasPrefix "s3://" (get $variables "TOOLYARD_SNAPSHOT_STORE" | toString) }}
{{- $url := urlParse (get $variables "TOOLYARD_S3_ENDPOINT" | default "https://s3") }}
{{- $port := regexFind ":[0-9]+$" $url.host | trimPrefix ":" | default (ternary "443" "80" (eq $url.scheme "https")) }}
{{- $s3 = list (dict "ports" (list (dict "port" (int $port)))) }}
{{- end }}

{{- $metrics := list }}
{{- with $policy.metricsFrom }}{{ $metrics = list (dict "from" . "ports" (list (dict "port" 8101))) }}{{ end }}
{{- $clients := dict "ports" (list (dict "port" 8100)) }}
{{- with $policy.gatewayFrom }}{{ $_ := set $clients "from" (concat . (list $pods.tunnel $pods.test)) }}{{ end }}

{{- $rules := dict
  "gateway" (dict "ingress" (append $metrics $clients) "egress" (concat (list $postgres $nats $https) $more))
  "jobs" (dict "ingress" $metrics "egress" (concat (list $postgres $nats) $s3 $more))
  "executor" (dict "ingress" $metrics "egress" (concat (list $nats $apiAndWeb) $more))
  "migrate" (dict "egress" (concat (list $postgres (dict "ports" (list (dict "port" .Values.postgres.port)))) $policy.extraEgress))
  "test" (dict "egress" (list $gateway $nats)) }}
{{- if .Values.cloudflareTunnel.enabled }}
{{- $_ := set $rules "tunnel" (dict "egress" (list $gateway $https $cloudflare)) }}
{{- end }}
{{- $search := list }}
{{- if .Values.searxng.enabled }}
{{- $port := list (dict "port" 8080) }}
{{- $search = list (dict "to" (list $pods.searxng) "ports" $port) }}
{{- $_ := set $rules "searxng" (dict "ingress" (list (dict "from" (list $pods.research) "ports" $port)) "egress" (list $web)) }}
{{- end }}
{{- if .Values.research.enabled }}
{{- $_ := set $rules "research" (dict "ingress" $metrics "egress" (concat (list $postgres $nats $web) $search $more)) }}
{{- end }}
{{- if .Values.repos.enabled }}
{{- $models := ternary (list $https) list .Values.bridge.enabled }}
{{- range .Values.repos.modelPorts }}{{ $models = append $models (dict "ports" (list (dict "port" (int .)))) }}{{ end }}
{{- $_ := set $rules "repos" (dict "ingress" $metrics "egress" (concat (list $postgres $nats) $models $more)) }}
{{- end }}
{{- if .Values.bridge.enabled }}
{{- $_ := set $rules "bridge" (dict "ingress" $metrics "egress" (concat (list $postgres $nats $https) $more)) }}
{{- end }}
{{- if .Values.vm.enabled }}
{{- $_ := set $rules "vm" (dict "ingress" $metrics "egress" (concat (list $nats $web) $more)) }}
{{- end }}
{{- if .Values.postgres.bundled }}
{{- $_ := set $rules "postgres" (dict "ingress" (list (dict "from" (list $pods.gateway $pods.jobs $pods.research $pods.repos $pods.bridge $pods.migrate) "ports" (list (dict "port" 5432))))) }}
{{- end }}
{{- if .Values.nats.bundled }}
{{- $_ := set $rules "nats" (dict "ingress" (list (dict "from" (list $pods.gateway $pods.jobs $pods.research $pods.repos $pods.bridge $pods.executor $pods.vm $pods.test) "ports" (list (dict "port" 4222))))) }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "toolyard.metadata" (list . "only-dns") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "toolyard.selector" (list . "") | nindent 6 }}
  policyTypes: [Ingress, Egress]
  egress: [{ ports: [{ port: 53, protocol: UDP }, { port: 53, protocol: TCP }] }]
{{- range $component, $spec := $rules }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "toolyard.metadata" (list $ $component) | nindent 2 }}
spec:
  policyTypes: [Ingress, Egress]
  {{- merge (dict) $spec (get $pods $component) | toYaml | nindent 2 }}
{{- end }}
{{- end }}
