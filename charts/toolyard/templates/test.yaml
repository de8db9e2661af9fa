{{- $gateway := printf "%s-gateway" (include "toolyard.name" .) }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "toolyard.metadata" (list . "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "toolyard.pod" (list . 10001) | nindent 2 }}
  automountServiceAccountToken: false
  restartPolicy: Never
  nodeSelector: {{ toJson .Values.jobs.nodeSelector }}
  tolerations: {{ toJson .Values.jobs.tolerations }}
  containers:
    - name: test
      image: {{ include "toolyard.image" . | quote }}
      command: [sh, /scripts/helm-test]
      {{- include "toolyard.confined" . | nindent 6 }}
      resources: {{ toJson .Values.jobs.resources }}
      env:
        - { name: HOST, value: {{ $gateway }} }
        - { name: PORT, value: "{{ .Values.service.port }}" }
        - { name: TOOLYARD_URL, value: "http://{{ $gateway }}:{{ .Values.service.port }}/mcp" }
        {{- range list "TOOLYARD_NATS_CA" "TOOLYARD_NATS_CERT" "TOOLYARD_NATS_KEY" }}
        - { name: {{ . }}, value: {{ get $.Values.settings . | quote }} }
        {{- end }}
        {{- include "toolyard.natsUrl" (list . "NATS_URL" "operator") | nindent 8 }}
      volumeMounts:
        - { name: scripts, mountPath: /scripts, readOnly: true }
        - { name: config, mountPath: /config, readOnly: true }
  volumes:
    - { name: scripts, configMap: { name: {{ include "toolyard.name" . }}-scripts } }
    - { name: config, configMap: { name: {{ include "toolyard.name" . }}-config } }
