{{- if and .Values.bridge.enabled (not .Values.repos.enabled) }}{{ fail "bridge.enabled needs repos.enabled" }}{{ end }}
{{- $secret := include "toolyard.secret" . }}
{{- range $service := list "gateway" "jobs" "executor" (ternary "research" "" .Values.research.enabled) (ternary "repos" "" .Values.repos.enabled) (ternary "bridge" "" .Values.bridge.enabled) | compact }}
{{- $values := get $.Values $service }}
{{- $which := list $ $service }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "toolyard.metadata" $which | nindent 2 }}
spec:
  {{- if not $values.autoscaling.enabled }}
  replicas: {{ $values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 25% }
  selector:
    matchLabels:
      {{- include "toolyard.selector" $which | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "toolyard.selector" $which | nindent 8 }}
      annotations:
        checksum/settings: {{ include (print $.Template.BasePath "/settings.yaml") $ | sha256sum }}
        {{- with $values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- include "toolyard.pod" (list $ 10001) | nindent 6 }}
      # A lost DNS query would cost 5 s, which is nearly all that a call waits for a connection to Postgres.
      dnsConfig: { options: [{ name: timeout, value: "2" }, { name: attempts, value: "5" }] }
      automountServiceAccountToken: {{ eq $service "executor" }}
      {{- if eq $service "executor" }}
      serviceAccountName: {{ include "toolyard.name" $ }}-executor
      {{- end }}
      {{- if eq $service "gateway" }}
      # Calls in progress are answered first.
      {{- $detach := toString (get $.Values.settings "TOOLYARD_DETACH_SECONDS") }}
      terminationGracePeriodSeconds: {{ add $values.shutdownDelaySeconds (ternary 3600 (max 45 (int $detach)) (eq $detach "0")) 10 }}
      {{- else }}
      terminationGracePeriodSeconds: 40
      {{- end }}
      nodeSelector: {{ toJson $values.nodeSelector }}
      tolerations: {{ toJson $values.tolerations }}
      affinity: {{ toJson $values.affinity }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "toolyard.selector" $which | nindent 14 }}
      containers:
        - name: {{ $service }}
          image: {{ include "toolyard.image" $ | quote }}
          args: [{{ $service }}]
          {{- include "toolyard.confined" $ | nindent 10 }}
          resources: {{ toJson $values.resources }}
          envFrom:
            - configMapRef: { name: {{ include "toolyard.name" $ }}-settings }
            {{- if and (eq $service "gateway") $.Values.secretSettings }}
            - secretRef: { name: {{ quote $.Values.secretSettings }} }
            {{- else if $values.secretSettings }}
            - secretRef: { name: {{ quote $values.secretSettings }} }
            {{- end }}
          env:
            {{- include "toolyard.natsUrl" (list $ "NATS_URL" (ternary "site" $service (eq $service "executor"))) | nindent 12 }}
            {{- if ne $service "executor" }}
            {{- include "toolyard.databaseUrl" $ | nindent 12 }}
            {{- end }}
            {{- if eq $service "gateway" }}
            {{- include "toolyard.fromSecret" (list "TOOLYARD_TOKEN" $secret "token") | nindent 12 }}
            {{- include "toolyard.fromSecret" (list "TOOLYARD_SECRET_KEY" $secret "secret-key") | nindent 12 }}
            {{- else if eq $service "jobs" }}
            {{- include "toolyard.natsUrl" (list $ "OPERATOR_NATS_URL" "operator") | nindent 12 }}
            {{- end }}
            {{- with $.Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            {{- if eq $service "gateway" }}
            - { name: http, containerPort: 8100 }
            {{- end }}
            - { name: health, containerPort: 8101 }
          # A service opens its port once the database is migrated.
          startupProbe:
            httpGet: { path: /healthz, port: health }
            periodSeconds: 1
            timeoutSeconds: 3
            failureThreshold: 600
          readinessProbe:
            httpGet: { path: /readyz, port: health }
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /healthz, port: health }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - { name: config, mountPath: /config, readOnly: true }
            - { name: data, mountPath: /data }
            {{- if eq $service "jobs" }}
            - { name: scripts, mountPath: /usr/local/sbin, readOnly: true }
            {{- if $values.snapshotClaim }}
            - { name: snapshots, mountPath: /snapshots }
            {{- end }}
            {{- end }}
      volumes:
        - { name: config, configMap: { name: {{ include "toolyard.name" $ }}-config } }
        - { name: data, emptyDir: {} }
        {{- if eq $service "jobs" }}
        - { name: scripts, configMap: { name: {{ include "toolyard.name" $ }}-scripts, defaultMode: 365 } }
        {{- with $values.snapshotClaim }}
        - { name: snapshots, persistentVolumeClaim: { claimName: {{ quote . }} } }
        {{- end }}
        {{- end }}
---
{{ include "toolyard.disruptionBudget" $which }}
{{- with $values.autoscaling }}
{{- if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "toolyard.metadata" $which | nindent 2 }}
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: {{ include "toolyard.name" $ }}-{{ $service }} }
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    {{- if .cpuPercent }}
    - type: Resource
      resource: { name: cpu, target: { type: Utilization, averageUtilization: {{ .cpuPercent }} } }
    {{- end }}
    {{- if .queueDepth }}
    - type: Pods
      pods:
        metric: { name: toolyard_executor_queue_depth }
        target: { type: AverageValue, averageValue: "{{ .queueDepth }}" }
    {{- end }}
    {{- with .metrics }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}
{{- end }}
{{- end }}
