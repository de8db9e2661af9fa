{{- if not .Values.existingSecret }}
{{- $data := (lookup "v1" "Secret" .Release.Namespace (include "toolyard.name" .)).data | default dict }}
{{- $known := len $data }}
{{- range list "token" "secret-key" "postgres-password" "nats-gateway-password" "nats-jobs-password" "nats-research-password" "nats-repos-password" "nats-bridge-password" "nats-site-password" "nats-operator-password" "nats-vm-password" }}
{{- if not (hasKey $data .) }}{{ $_ := set $data . (printf "%s%s" (ternary "ty_" "" (eq . "token")) (randAlphaNum 48) | b64enc) }}{{ end }}
{{- end }}
{{- if ne $known (len $data) }}
# A hook is no part of a revision, so a rollback brings back no old secret, and an uninstall leaves this with the database.
apiVersion: v1
kind: Secret
metadata:
  {{- include "toolyard.metadata" (list . "") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-1"
data: {{ toJson $data }}
{{- end }}
{{- end }}
