{{- $labels := .Values.monitoring.labels }}
{{- if .Values.monitoring.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "toolyard.metadata" (list . "") | nindent 2 }}
    {{- with $labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "toolyard.selector" (list . "") | nindent 6 }}
  podMetricsEndpoints: [{ port: health }]
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "toolyard.metadata" (list . "") | nindent 2 }}
    {{- with $labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "toolyard.metadata" (list . "dashboard") | nindent 2 }}
    {{- merge (dict) $labels (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  toolyard.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
