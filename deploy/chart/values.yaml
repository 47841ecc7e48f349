image:
  # Where you have pushed the image that the Dockerfile builds.
  repository: ucmd
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The arena on each node.
dram: 8Gi
# If empty, it follows `dram` and `ssd`, and a change to those rolls the pods.
# With a limit that leaves room, the running daemons resize in place.
memoryLimit: ""
cpuRequest: "1"

# Directories on the node, like {path: /mnt/nvme0/ucmd, size: 2Ti}. They are given to the daemon's user.
ssd: []

# Shared stores, like "valkey://:${VALKEY_PASSWORD}@valkey:6379".
stores: []
# A Secret whose keys become the daemon's environment: for ${NAME} above, and for AWS_ variables.
secretName: ""

# Any other key of ucmd's configuration file, like {max_age: 30d, quota: ["llama:25%"]}.
settings: {log_format: json}

# Engines mount this directory of the node, and join this group. Each member can read every block.
socket:
  directory: /run/ucmd
  group: 2000
user: 10001

# A pod that stops leaves its arena for the next. Turn this off before you uninstall.
warmRollout: true
maxUnavailable: 1
# Without a warm rollout, this is the time to write DRAM out to the drives and stores.
terminationGracePeriodSeconds: 120

metrics:
  port: 9464
  # These two need the Prometheus Operator, and the dashboard needs Grafana's sidecar.
  podMonitor: false
  alerts: false
  dashboard: false
  # For those three, such as the `release` label that your Prometheus selects.
  labels: {}

tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
nodeSelector: {}
affinity: {}
priorityClassName: ""
