{{- if not .Values.existingSecret }}
{{- $before := (lookup "v1" "Secret" .Release.Namespace (include "toolyard.name" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "toolyard.metadata" (list . "") | nindent 2 }}
  # The database outlives the release, and is of no use without these.
  annotations: { helm.sh/resource-policy: keep }
data:
  {{- range list "token" "secret-key" "postgres-password" "nats-gateway-password" "nats-jobs-password" "nats-site-password" "nats-operator-password" }}
  {{ . }}: {{ get $before . | default (printf "%s%s" (ternary "ty_" "" (eq . "token")) (randAlphaNum 48) | b64enc) }}
  {{- end }}
{{- end }}
