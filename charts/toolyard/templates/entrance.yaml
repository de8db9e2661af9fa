{{- $gateway := printf "%s-gateway" (include "toolyard.name" .) }}
apiVersion: v1
kind: Service
metadata:
  {{- include "toolyard.metadata" (list . "gateway") | nindent 2 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "toolyard.selector" (list . "gateway") | nindent 4 }}
  ports: [{ name: http, port: {{ .Values.service.port }}, targetPort: http }]
{{- with .Values.ingress }}
{{- if .enabled }}
{{- $host := (required "an ingress needs publicUrl" $.Values.publicUrl | urlParse).hostname }}
{{- $previews := regexFind "[*][.][^:/]+" (get $.Values.settings "TOOLYARD_PREVIEW_URL" | toString) }}
{{- $hosts := compact (list $host $previews) }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "toolyard.metadata" (list $ "gateway") | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .tlsSecret }}
  tls: [{ hosts: {{ toJson $hosts }}, secretName: {{ quote . }} }]
  {{- end }}
  rules:
    {{- range $hosts }}
    - host: {{ quote . }}
      http:
        paths: [{ path: /, pathType: Prefix, backend: { service: { name: {{ $gateway }}, port: { name: http } } } }]
    {{- end }}
{{- end }}
{{- end }}
{{- with .Values.cloudflareTunnel }}
{{- if .enabled }}
{{- $_ := required "a tunnel needs publicUrl" $.Values.publicUrl }}
{{- $which := list $ "tunnel" }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "toolyard.metadata" $which | nindent 2 }}
spec:
  replicas: {{ .replicas }}
  selector:
    matchLabels:
      {{- include "toolyard.selector" $which | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "toolyard.selector" $which | nindent 8 }}
    spec:
      {{- include "toolyard.pod" (list $ 65532) | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      nodeSelector: {{ toJson .nodeSelector }}
      tolerations: {{ toJson .tolerations }}
      containers:
        - name: cloudflared
          image: {{ quote .image }}
          args: [tunnel, --no-autoupdate, --grace-period, 55s, --metrics, "0.0.0.0:2000", run]
          {{- include "toolyard.confined" $ | nindent 10 }}
          resources: { requests: { cpu: 50m, memory: 64Mi } }
          env:
            {{- include "toolyard.fromSecret" (list "TUNNEL_TOKEN" (required "set cloudflareTunnel.tokenSecret" .tokenSecret) "token") | nindent 12 }}
          readinessProbe:
            httpGet: { path: /ready, port: 2000 }
---
{{ include "toolyard.disruptionBudget" $which }}
{{- end }}
{{- end }}
