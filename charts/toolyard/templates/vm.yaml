{{- if .Values.vm.enabled }}
{{- $vm := .Values.vm }}
{{- $which := list . "vm" }}
{{- if eq $vm.site .Values.workspaces.site }}{{ fail "vm.site must differ from workspaces.site" }}{{ end }}
{{- $resources := deepCopy $vm.resources }}
{{- with $vm.kvmResource }}{{ $resources = merge $resources (dict "limits" (dict . 1)) }}{{ end }}
{{- $files := merge (dict "toolyard.toml" $vm.config) .Values.configFiles | toJson }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "toolyard.metadata" $which | nindent 2 }}
data: {{ $files }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "toolyard.metadata" $which | nindent 2 }}
spec:
  serviceName: {{ include "toolyard.name" . }}-vm
  # Or a pod that is never ready would also never be replaced.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "toolyard.selector" $which | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "toolyard.selector" $which | nindent 8 }}
      annotations:
        checksum/settings: {{ print (include (print .Template.BasePath "/settings.yaml") .) $files | sha256sum }}
    spec:
      {{- include "toolyard.pod" (list . $vm.kvmGroups 10001) | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40
      nodeSelector: {{ toJson $vm.nodeSelector }}
      tolerations: {{ toJson $vm.tolerations }}
      containers:
        - name: vm
          image: {{ required "set vm.image to where you pushed the image of deploy/images/vm-worker.Dockerfile" $vm.image | quote }}
          args: [executor]
          {{- include "toolyard.confined" . | nindent 10 }}
          resources: {{ toJson $resources }}
          envFrom: [{ configMapRef: { name: {{ include "toolyard.name" . }}-settings } }]
          env:
            {{- include "toolyard.natsUrl" (list . "NATS_URL" "vm") | nindent 12 }}
            - { name: DEVBOX_RUNTIME_MODE, value: vm }
            - { name: TOOLYARD_SITE, value: {{ quote $vm.site }} }
            {{- with .Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          ports: [{ name: health, containerPort: 8101 }]
          # The first start copies the base image.
          startupProbe:
            httpGet: { path: /healthz, port: health }
            periodSeconds: 2
            timeoutSeconds: 3
            failureThreshold: 300
          readinessProbe:
            httpGet: { path: /readyz, port: health }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /healthz, port: health }
            timeoutSeconds: 10
            failureThreshold: 12
          volumeMounts:
            - { name: config, mountPath: /config, readOnly: true }
            - { name: data, mountPath: /data }
      volumes: [{ name: config, configMap: { name: {{ include "toolyard.name" . }}-vm } }]
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $vm.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources: { requests: { storage: {{ quote $vm.storage }} } }
{{- end }}
