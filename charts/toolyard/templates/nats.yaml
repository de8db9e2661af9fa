{{- if .Values.nats.bundled }}
{{- $which := list . "nats" }}
{{- $users := .Files.Get "files/nats-users.conf" }}
{{- $names := list "gateway" "jobs" "research" "repos" "operator" "site" }}
{{- if .Values.bridge.enabled }}
{{- $names = append $names "bridge" }}
{{- else }}
{{- $users = regexReplaceAll ".*BRIDGE_PASSWORD.*\n" $users "" }}
{{- end }}
{{- if .Values.vm.enabled }}
{{- $site := regexFind ".*SITE_ID.*\n" $users }}
{{- $users = replace $site (print $site ($site | replace "SITE_ID" .Values.vm.site | replace "SITE_PASSWORD" "VM_PASSWORD")) $users }}
{{- $names = append $names "vm" }}
{{- end }}
{{- $users = replace "SITE_ID" .Values.workspaces.site $users }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "toolyard.metadata" $which | nindent 2 }}
data:
  users.conf: {{ toJson $users }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "toolyard.metadata" $which | nindent 2 }}
spec:
  selector:
    {{- include "toolyard.selector" $which | nindent 4 }}
  ports: [{ name: nats, port: 4222 }]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "toolyard.metadata" $which | nindent 2 }}
spec:
  # Two at once would each have half of the clients.
  strategy: { type: Recreate }
  selector:
    matchLabels:
      {{- include "toolyard.selector" $which | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "toolyard.selector" $which | nindent 8 }}
      # An upgrade restarts it only if the permissions have changed.
      annotations: { checksum/users: {{ sha256sum $users }} }
    spec:
      {{- include "toolyard.pod" (list . 10001) | nindent 6 }}
      automountServiceAccountToken: false
      nodeSelector: {{ toJson .Values.nats.nodeSelector }}
      tolerations: {{ toJson .Values.nats.tolerations }}
      containers:
        - name: nats
          image: {{ quote .Values.nats.image }}
          command: [nats-server, --config, /config/users.conf, --http_port, "8222"]
          {{- include "toolyard.confined" . | nindent 10 }}
          resources: {{ toJson .Values.nats.resources }}
          env:
            {{- range $names }}
            {{- include "toolyard.fromSecret" (list (upper .) (include "toolyard.secret" $) (printf "nats-%s-password" .)) | nindent 12 }}
            {{- /* Unquoted, NATS would read a password that begins with a digit as a number. */}}
            - { name: {{ upper . }}_PASSWORD, value: '"$({{ upper . }})"' }
            {{- end }}
          readinessProbe:
            httpGet: { path: /healthz, port: 8222 }
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 5
          livenessProbe:
            httpGet: { path: /healthz, port: 8222 }
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts: [{ name: config, mountPath: /config, readOnly: true }]
      volumes: [{ name: config, configMap: { name: {{ include "toolyard.name" . }}-nats } }]
{{- end }}
