{{- if .Values.postgres.bundled }}
{{- $which := list . "postgres" }}
apiVersion: v1
kind: Service
metadata:
  {{- include "toolyard.metadata" $which | nindent 2 }}
spec:
  selector:
    {{- include "toolyard.selector" $which | nindent 4 }}
  ports: [{ name: postgres, port: 5432 }]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "toolyard.metadata" $which | nindent 2 }}
spec:
  serviceName: {{ include "toolyard.name" . }}-postgres
  selector:
    matchLabels:
      {{- include "toolyard.selector" $which | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "toolyard.selector" $which | nindent 8 }}
    spec:
      {{- include "toolyard.pod" (list . (int .Values.postgres.user)) | nindent 6 }}
      automountServiceAccountToken: false
      nodeSelector: {{ toJson .Values.postgres.nodeSelector }}
      tolerations: {{ toJson .Values.postgres.tolerations }}
      containers:
        - name: postgres
          image: {{ quote .Values.postgres.image }}
          {{- include "toolyard.confined" . | nindent 10 }}
          resources: {{ toJson .Values.postgres.resources }}
          env:
            - { name: POSTGRES_USER, value: toolyard }
            - { name: POSTGRES_PASSWORD_FILE, value: /secret/password }
            # The volume's top is not the user's own, which Postgres insists on.
            - { name: PGDATA, value: /var/lib/postgresql/data/cluster }
          # Over TCP, since the image's first start runs a server of its own on the socket alone.
          readinessProbe:
            exec: { command: [pg_isready, -h, 127.0.0.1, -U, toolyard] }
            periodSeconds: 3
            timeoutSeconds: 5
            failureThreshold: 5
          volumeMounts:
            - { name: data, mountPath: /var/lib/postgresql/data }
            - { name: socket, mountPath: /var/run/postgresql }
            - { name: tmp, mountPath: /tmp }
            - { name: secret, mountPath: /secret, readOnly: true }
      volumes:
        - { name: socket, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
        - name: secret
          secret: { secretName: {{ include "toolyard.secret" . | quote }}, items: [{ key: postgres-password, path: password }] }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.postgres.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources: { requests: { storage: {{ quote .Values.postgres.storage }} } }
{{- end }}
