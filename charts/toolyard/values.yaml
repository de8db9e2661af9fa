# docs/kubernetes.md leads through these.

image:
  # Required: built from deploy/images/toolyard.Dockerfile.
  repository: ""
  # Empty: the chart's appVersion. Give each build a tag of its own.
  tag: ""
  pullPolicy: IfNotPresent
# Names of secrets in the release's namespace.
imagePullSecrets: []

# The address that clients use, such as https://toolyard.example.com.
publicUrl: ""
# Any setting of docs/settings.md but the secrets, for every service.
settings: {}
# A secret whose keys are settings for the gateway alone, such as TOOLYARD_OIDC_CLIENT_SECRET.
secretSettings: ""
# Variables for every service, as a pod spells them, such as OTEL_EXPORTER_OTLP_HEADERS from a secret.
extraEnv: []
# The text of toolyard.toml: --set-file config=toolyard.toml
config: ""
# Files beside it in /config, by name: set-up scripts, a company's certificate authority.
configFiles: {}

# Empty: the chart makes one at the first install, and keeps it. Its keys are token, secret-key, postgres-password,
# and nats-USER-password for gateway, jobs, research, repos, site and operator, and for bridge and vm if they are enabled.
existingSecret: ""

gateway:
  replicas: 2
  resources:
    requests: { cpu: 100m, memory: 128Mi }
    limits: { memory: 1Gi }
  # How long a replica that is stopping still answers, while load balancers move its clients away.
  shutdownDelaySeconds: 10
  # `metrics` are further ones, as a HorizontalPodAutoscaler spells them.
  autoscaling: { enabled: false, minReplicas: 2, maxReplicas: 8, cpuPercent: 300, metrics: [] }
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}

jobs:
  replicas: 2
  # Snapshots are off until they have a store: this claim, which every replica mounts, or settings.TOOLYARD_SNAPSHOT_STORE
  # with an S3 bucket.
  snapshotClaim: ""
  # A secret with TOOLYARD_S3_SECRET_ACCESS_KEY.
  secretSettings: ""
  resources:
    requests: { cpu: 100m, memory: 64Mi }
    limits: { memory: 512Mi }
  autoscaling: { enabled: false, minReplicas: 2, maxReplicas: 4, cpuPercent: 300, metrics: [] }
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}

# The web tools.
research:
  enabled: true
  replicas: 2
  # A secret whose keys are settings for it alone, such as TOOLYARD_BRAVE_API_KEY.
  secretSettings: ""
  # Each of its three to five parsers may take 512Mi for a hostile document.
  resources:
    requests: { cpu: 100m, memory: 128Mi }
    limits: { memory: 3Gi }
  autoscaling: { enabled: false, minReplicas: 2, maxReplicas: 6, cpuPercent: 300, metrics: [] }
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}

# Delegation and checks. The models go in `config`.
repos:
  enabled: true
  replicas: 2
  # A secret whose keys are the variables that the models name in api_key_env.
  secretSettings: ""
  # On which it may reach providers: HTTPS, and vLLM's and Ollama's usual ones.
  modelPorts: [443, 8000, 11434]
  # Each task in hand has its repository's history on the node's disk.
  resources:
    requests: { cpu: 100m, memory: 128Mi }
    limits: { memory: 2Gi }
  autoscaling: { enabled: false, minReplicas: 2, maxReplicas: 6, cpuPercent: 300, metrics: [] }
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}

# The GitHub bridge. Its [bridge] goes in `config`.
bridge:
  enabled: false
  replicas: 1
  # A secret with TOOLYARD_BRIDGE_TOKEN or TOOLYARD_BRIDGE_APP_KEY.
  secretSettings: ""
  resources:
    requests: { cpu: 50m, memory: 64Mi }
    limits: { memory: 1Gi }
  autoscaling: { enabled: false, minReplicas: 1, maxReplicas: 3, cpuPercent: 300, metrics: [] }
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}

# A search provider of your own, which `web` discovery then uses.
searxng:
  enabled: false
  image: searxng/searxng:latest
  # Its settings.yml. Only the research service may reach it, and its key signs nothing that is used.
  settings:
    use_default_settings: true
    server: { secret_key: toolyard, limiter: false, image_proxy: false }
    search: { formats: [json] }
  resources:
    requests: { cpu: 50m, memory: 256Mi }
  nodeSelector: {}
  tolerations: []

executor:
  replicas: 2
  # Commands and jobs that each runs at once. They run in the workspaces' pods, not in this one.
  slots: 64
  resources:
    requests: { cpu: 100m, memory: 128Mi }
    limits: { memory: 1Gi }
  # `queueDepth` is the average of toolyard_executor_queue_depth to aim at, and needs a custom metrics adapter.
  # 0 leaves it out.
  autoscaling: { enabled: false, minReplicas: 2, maxReplicas: 10, cpuPercent: 300, queueDepth: 0, metrics: [] }
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}

workspaces:
  # Required: built from deploy/images/workspace.Dockerfile, or any other Linux image.
  image: ""
  # Empty: the release's namespace with -workspaces. It is never deleted with the release.
  namespace: ""
  # With false it must exist, and should enforce the restricted Pod Security Standard.
  createNamespace: true
  # The site's id. It cannot be changed later.
  site: kubernetes
  # Names of secrets in that namespace, for the workspaces' images and for Toolyard's own.
  imagePullSecrets: []
  # With false, sandboxes also run where NetworkPolicy is not enforced, and can then reach the cluster's network.
  networkCheck: true
  # A ResourceQuota's `hard`, such as { pods: 200, requests.storage: 2Ti }.
  quota: {}

# One worker for VM workspaces, as a site of its own. Its VMs end with its pod, and their files are kept.
vm:
  enabled: false
  # Built from deploy/images/vm-worker.Dockerfile.
  image: ""
  # The site's id. It cannot be changed later.
  site: vm
  # The text of its own toolyard.toml, which can have only VM profiles.
  config: ""
  # The resource under which a device plugin offers /dev/kvm. Empty: ask for none, and allow emulation in `config`.
  kvmResource: devices.kubevirt.io/kvm
  # The id of the group that has /dev/kvm on the nodes, unless anyone may open it.
  kvmGroups: []
  storage: 200Gi
  storageClass: ""
  # Its VMs together get nine tenths of the memory limit.
  resources:
    requests: { cpu: "2" }
    limits: { memory: 16Gi }
  nodeSelector: {}
  tolerations: []

postgres:
  # One instance with no backups, for a trial.
  bundled: true
  image: postgres:17-alpine
  # The image's user `postgres`.
  user: 70
  storage: 20Gi
  storageClass: ""
  resources:
    requests: { cpu: 100m, memory: 256Mi }
  nodeSelector: {}
  tolerations: []
  # A secret whose key `url` is the DATABASE_URL to use instead.
  urlSecret: ""
  # That server's port, for the network policy.
  port: 5432

nats:
  # One instance, for a trial.
  bundled: true
  image: nats:2.11-alpine
  resources:
    requests: { cpu: 50m, memory: 64Mi }
  nodeSelector: {}
  tolerations: []
  # A secret whose keys gateway, jobs, research, repos, site, operator and, if they are enabled, bridge and vm are the NATS_URLs to use instead.
  urlsSecret: ""
  # Those servers' port, for the network policy.
  port: 4222

migrations:
  # Migrate before an upgrade replaces any pod. Without it, the first new pod does.
  beforeUpgrade: true

service:
  type: ClusterIP
  port: 8100
  annotations: {}

# Its host is publicUrl's.
ingress:
  enabled: false
  className: ""
  annotations: {}
  tlsSecret: ""

cloudflareTunnel:
  enabled: false
  image: cloudflare/cloudflared:latest
  replicas: 2
  nodeSelector: {}
  tolerations: []
  # A secret whose key `token` is the tunnel's.
  tokenSecret: ""

# For the services. The workspaces' namespace always denies everything.
networkPolicy:
  enabled: true
  # Peers that may reach the gateway's port. Empty: any.
  gatewayFrom: []
  # Peers that may read /metrics.
  metricsFrom: [{ namespaceSelector: {} }]
  # More egress rules for the services, such as for a package index on a port of its own.
  extraEgress: []

monitoring:
  # These two need the Prometheus Operator.
  podMonitor: false
  alerts: false
  # A config map that Grafana's sidecar picks up.
  dashboard: false
  labels: {}
