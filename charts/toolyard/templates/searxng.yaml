{{- if .Values.searxng.enabled }}
{{- $which := list . "searxng" }}
{{- $settings := toYaml .Values.searxng.settings }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "toolyard.metadata" $which | nindent 2 }}
data:
  settings.yml: {{ toJson $settings }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "toolyard.metadata" $which | nindent 2 }}
spec:
  selector:
    {{- include "toolyard.selector" $which | nindent 4 }}
  ports: [{ name: http, port: 8080 }]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "toolyard.metadata" $which | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "toolyard.selector" $which | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "toolyard.selector" $which | nindent 8 }}
      annotations: { checksum/settings: {{ sha256sum $settings }} }
    spec:
      {{- /* The image's user `searxng`. */}}
      {{- include "toolyard.pod" (list . 977) | nindent 6 }}
      automountServiceAccountToken: false
      nodeSelector: {{ toJson .Values.searxng.nodeSelector }}
      tolerations: {{ toJson .Values.searxng.tolerations }}
      containers:
        - name: searxng
          image: {{ quote .Values.searxng.image }}
          {{- include "toolyard.confined" . | nindent 10 }}
          resources: {{ toJson .Values.searxng.resources }}
          readinessProbe:
            httpGet: { path: /healthz, port: 8080 }
            timeoutSeconds: 5
          volumeMounts:
            - { name: config, mountPath: /etc/searxng, readOnly: true }
            - { name: cache, mountPath: /var/cache/searxng }
            - { name: scratch, mountPath: /tmp }
      volumes:
        - { name: config, configMap: { name: {{ include "toolyard.name" . }}-searxng } }
        - { name: cache, emptyDir: {} }
        - { name: scratch, emptyDir: {} }
{{- end }}
