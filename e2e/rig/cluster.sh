#!/usr/bin/env bash
# Runs a command beside a one-node Kubernetes of its own, in namespaces with no way out, which end with it.
#
# KUBECONFIG is an administrator's, and kubectl, helm and promtool are on PATH. The node is 10.77.0.1, pods are in
# 10.77.1.0/24, and claims get folders of the machine. Nothing enforces NetworkPolicy until a test does.
set -euo pipefail
rig=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
programs=${XDG_CACHE_HOME:-$HOME/.cache}/toolyard/cluster-programs
cgroup=toolyard-rig

remove_cgroups() {
  find /sys/fs/cgroup -depth -type d \( -name "$cgroup" -o -path "*/$cgroup/*" \) -delete 2> /dev/null || true
}

if [ "${1:-}" != --in-namespace ]; then
  "$rig/images.sh"
  # shellcheck source=deploy/prerequisites.sh
  source "$rig/../../deploy/prerequisites.sh"
  install_missing conntrack:conntrack /usr/lib/cni/ptp:containernetworking-plugins
  if [ ! -x "$programs/bin/kubelet" ]; then
    micromamba create --quiet --yes --prefix "$programs" --channel conda-forge \
      kubernetes-{server,node,client}=1.34 kubernetes-helm=4 etcd coredns
  fi
  # Installing the package would start a Prometheus.
  if [ ! -x "$programs/bin/promtool" ]; then
    apt-get update -qq
    (cd "$programs" && apt-get download -qq prometheus && dpkg-deb -x prometheus_*.deb debian && cp debian/usr/bin/promtool bin)
  fi
  trap remove_cgroups EXIT
  unshare --net --mount --pid --fork --mount-proc --kill-child "$0" --in-namespace "$@"
  exit
fi
shift
# shellcheck source=e2e/rig/common.sh
source "$rig/common.sh"
node=10.77.0.1
export PATH=$programs/bin:$PATH KUBECONFIG=$run/kubeconfig CONTAINERD_ADDRESS=$run/node.sock
export HELM_CACHE_HOME=$run/helm HELM_CONFIG_HOME=$run/helm KUBECACHEDIR=$run/kubectl

prepare_machine() {
  chmod 755 "$run"
  # The kubelet and the plugins write to fixed places. etcd need not wait for a disk.
  for folder in /run /var/log /var/lib/kubelet /var/lib/cni "$run/etcd"; do
    mkdir -p "$folder" && mount -t tmpfs tmpfs "$folder"
  done
  mount --make-rshared /
  ip link set lo up
  ip link add node type bridge
  ip address add "$node/24" dev node
  ip link set node up
  ip route add 10.78.0.0/24 dev node
  sysctl -qw net.ipv4.ip_forward=1
  if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
    mkdir -p "/sys/fs/cgroup/$cgroup"
  else
    for controller in /sys/fs/cgroup/*/; do mkdir -p "$controller$cgroup"; done
    for file in cpuset.cpus cpuset.mems; do
      cat "/sys/fs/cgroup/cpuset/$file" > "/sys/fs/cgroup/cpuset/$cgroup/$file"
    done
  fi
}

start_runtime() {
  mkdir "$run/cni"
  # With ptp, all traffic between pods passes the node's packet filter.
  cat > "$run/cni/10-pods.conflist" << END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [
  {"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.77.1.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
  cat > "$run/node.toml" << END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
restrict_oom_score_adj = true
disable_apparmor = true
sandbox_image = "docker.io/toolyard-test/pause:latest"
cni = { bin_dir = "/usr/lib/cni", conf_dir = "$run/cni" }
END
  start_daemon node containerd --config "$run/node.toml" --root "$store/node" --state "$run/node" --address "$CONTAINERD_ADDRESS"
  await_daemon node ctr version
}

start_control_plane() {
  local token
  token=$(openssl rand -hex 16)
  echo "$token,admin,admin,system:masters" > "$run/tokens.csv"
  openssl genrsa -out "$run/accounts.key" 2048 2> /dev/null
  start_daemon etcd etcd --data-dir "$run/etcd/data"
  start_daemon api kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir "$run/api" --advertise-address "$node" \
    --token-auth-file "$run/tokens.csv" --authorization-mode RBAC --service-cluster-ip-range 10.78.0.0/24 \
    --service-account-issuer https://kubernetes.default.svc --service-account-key-file "$run/accounts.key" \
    --service-account-signing-key-file "$run/accounts.key" --kubelet-preferred-address-types InternalIP
  cat > "$KUBECONFIG" << END
apiVersion: v1
kind: Config
clusters: [{ name: rig, cluster: { server: "https://$node:6443", certificate-authority: $run/api/apiserver.crt } }]
users: [{ name: admin, user: { token: "$token" } }]
contexts: [{ name: rig, context: { cluster: rig, user: admin } }]
current-context: rig
END
  chmod 600 "$KUBECONFIG"
  export TOOLYARD_E2E_CLUSTER_TOKEN=$token
  await_daemon api kubectl get --raw /readyz
  start_daemon controllers kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 \
    --service-account-private-key-file "$run/accounts.key" --root-ca-file "$run/api/apiserver.crt" \
    --kube-api-qps 200 --kube-api-burst 400 --pvclaimbinder-sync-period 2s
  start_daemon scheduler kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0
}

start_node() {
  cat > "$run/kubelet.yaml" << END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://$CONTAINERD_ADDRESS
authentication: { anonymous: { enabled: true }, webhook: { enabled: false } }
authorization: { mode: AlwaysAllow }
cgroupDriver: cgroupfs
cgroupRoot: /$cgroup
enforceNodeAllocatable: []
podPidsLimit: 128
failSwapOn: false
clusterDNS: [$node]
clusterDomain: cluster.local
resolvConf: ""
imageGCHighThresholdPercent: 100
evictionHard: { nodefs.available: 100Mi }
END
  start_daemon kubelet kubelet --config "$run/kubelet.yaml" --kubeconfig "$KUBECONFIG" --root-dir "$run/kubelet" \
    --cert-dir "$run/kubelet-certificates" --node-ip "$node" --hostname-override rig
  start_daemon proxy kube-proxy --kubeconfig "$KUBECONFIG" --hostname-override rig --conntrack-max-per-core 0 \
    --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0
  printf '.:53 {\n bind %s\n kubernetes cluster.local {\n  kubeconfig %s rig\n }\n}\n' "$node" "$KUBECONFIG" > "$run/Corefile"
  start_daemon dns coredns -conf "$run/Corefile"
  for n in $(seq 200); do
    install -d -m 777 "$run/volumes/$n"
    echo "{\"apiVersion\": \"v1\", \"kind\": \"PersistentVolume\", \"metadata\": {\"name\": \"folder-$n\"}, \"spec\": {
      \"capacity\": {\"storage\": \"100Gi\"}, \"accessModes\": [\"ReadWriteOnce\"], \"hostPath\": {\"path\": \"$run/volumes/$n\"}}}"
  done | kubectl create --validate=false --filename - > /dev/null
  await_daemon kubelet kubectl wait --for condition=Ready node/rig --timeout 1s
}

stop_cluster() {
  local task
  for task in $(ctr --namespace k8s.io tasks list --quiet); do
    ctr --namespace k8s.io tasks kill --all --signal KILL "$task" 2> /dev/null || true
  done
  kill -KILL "${daemons[@]::${#daemons[@]}-3}" 2> /dev/null || true
  # The store outlives the cluster, and should hold only images.
  ctr --namespace k8s.io tasks list --quiet | xargs -r ctr --namespace k8s.io tasks delete --force > /dev/null 2>&1 || true
  ctr --namespace k8s.io containers list --quiet | xargs -r ctr --namespace k8s.io containers delete > /dev/null 2>&1 || true
  awk -v under="$run/" 'index($2, under) == 1 { print $2 }' /proc/mounts | sort -r | xargs -r umount --lazy 2> /dev/null || true
  stop_daemons
}

prepare_machine
# Docker only builds images here.
start_docker --bridge none --iptables=false --ip-forward=false --ip-masq=false
start_runtime
trap stop_cluster EXIT
"$rig/cluster-images.sh"
start_control_plane
start_node
"$@" 8>&-
