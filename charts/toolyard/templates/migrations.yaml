{{- if .Values.migrations.beforeUpgrade }}
# The release's own is still the old version's, and may lack a certificate authority that DATABASE_URL now names.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "toolyard.metadata" (list . "migrate") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
data: {{ toJson .Values.configFiles }}
---
# A migration that fails stops the upgrade while every old pod still runs.
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "toolyard.metadata" (list . "migrate") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 1
  template:
    metadata:
      labels:
        {{- include "toolyard.selector" (list . "migrate") | nindent 8 }}
    spec:
      {{- include "toolyard.pod" (list . 10001) | nindent 6 }}
      automountServiceAccountToken: false
      restartPolicy: Never
      nodeSelector: {{ toJson .Values.jobs.nodeSelector }}
      tolerations: {{ toJson .Values.jobs.tolerations }}
      containers:
        - name: migrate
          image: {{ include "toolyard.image" . | quote }}
          args: [migrate]
          {{- include "toolyard.confined" . | nindent 10 }}
          resources: {{ toJson .Values.jobs.resources }}
          env:
            {{- include "toolyard.databaseUrl" . | nindent 12 }}
            {{- with .Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          workingDir: /
          volumeMounts: [{ name: config, mountPath: /config, readOnly: true }]
      volumes: [{ name: config, configMap: { name: {{ include "toolyard.name" . }}-migrate } }]
{{- end }}
