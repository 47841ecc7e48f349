{{- $user := int64 .Values.user }}
{{- $group := int64 .Values.socket.group }}
{{- $directory := clean .Values.socket.directory }}
{{- $needRestart := pick .Values.settings "page_size" "backing" "lock" "no_lock" "numa" "hbm" "policy" "history" "socket_mode" }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "ucmd.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "ucmd.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    # A node has one socket and one arena, so the old pod goes first.
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ toJson .Values.maxUnavailable }}}
  template:
    metadata:
      labels: {{- include "ucmd.labels" . | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: ucmd
        checksum/settings-that-need-a-restart: {{ toJson $needRestart | sha256sum }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ int64 .Values.terminationGracePeriodSeconds }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      tolerations: {{ toJson .Values.tolerations }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{ toJson .Values.affinity }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      securityContext:
        runAsUser: {{ $user }}
        runAsGroup: {{ $group }}
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet makes a node's directories for root.
        - name: directories
          {{- include "ucmd.image" . | nindent 10 }}
          command:
            - sh
            - -ec
            - |
              chown {{ $user }}:{{ $group }} {{ $directory }}
              chmod 755 {{ $directory }}
              {{- range .Values.ssd }}
              chown {{ $user }} {{ clean .path }}
              chmod 700 {{ clean .path }}
              {{- end }}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN, FOWNER]}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 32Mi}
          volumeMounts:
            - {name: socket, mountPath: {{ $directory }}}
            {{- range $number, $drive := .Values.ssd }}
            - {name: ssd-{{ $number }}, mountPath: {{ clean $drive.path }}}
            {{- end }}
      containers:
        - name: ucmd
          {{- include "ucmd.image" . | nindent 10 }}
          command: [ucmd, --config, /etc/ucmd/ucmd.toml]
          env:
            - {name: UCM_SOCKET, value: {{ include "ucmd.socket" . }}}
          {{- with .Values.secretName }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            - {name: metrics, containerPort: {{ int64 .Values.metrics.port }}}
          securityContext: {{- include "ucmd.unprivileged" . | nindent 12 }}
          resources:
            requests: {cpu: {{ quote .Values.cpuRequest }}, memory: {{ include "ucmd.memory" . }}}
            limits: {memory: {{ include "ucmd.memory" . }}}
          {{- if .Values.warmRollout }}
          lifecycle:
            preStop:
              # The daemon obeys its first signal, and the kubelet's SIGTERM would free the arena.
              exec: {command: [sh, -c, "kill -USR1 1; sleep 1"]}
          {{- end }}
          # A large arena takes minutes to allocate.
          startupProbe:
            exec: {command: [ucmctl, ping]}
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 450
          readinessProbe:
            exec: {command: [ucmctl, ping]}
            periodSeconds: 30
            timeoutSeconds: 10
          livenessProbe:
            exec: {command: [ucmctl, stats, --json]}
            periodSeconds: 30
            timeoutSeconds: 20
          volumeMounts:
            - {name: socket, mountPath: {{ $directory }}}
            - {name: settings, mountPath: /etc/ucmd, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
            {{- range $number, $drive := .Values.ssd }}
            - {name: ssd-{{ $number }}, mountPath: {{ clean $drive.path }}}
            {{- end }}
        - name: reloader
          {{- include "ucmd.image" . | nindent 10 }}
          command:
            - sh
            - -c
            - |
              trap 'exit 0' TERM
              while :; do
                now=$(cksum </etc/ucmd/ucmd.toml)
                if [ "$now" != "$applied" ] && ucmctl ping >/dev/null 2>&1; then
                  applied=$now
                  ucmctl reload
                fi
                sleep 2
              done
          env:
            - {name: UCM_SOCKET, value: {{ include "ucmd.socket" . }}}
          securityContext: {{- include "ucmd.unprivileged" . | nindent 12 }}
          resources:
            requests: {cpu: 10m, memory: 128Mi}
            limits: {memory: 128Mi}
          volumeMounts:
            - {name: socket, mountPath: {{ $directory }}}
            - {name: settings, mountPath: /etc/ucmd, readOnly: true}
      volumes:
        - name: socket
          hostPath: {path: {{ $directory }}, type: DirectoryOrCreate}
        - name: settings
          configMap: {name: {{ .Release.Name | quote }}}
        # The node's own, so that the arena outlives the pod.
        - name: shm
          hostPath: {path: /dev/shm, type: Directory}
        {{- range $number, $drive := .Values.ssd }}
        - name: ssd-{{ $number }}
          hostPath: {path: {{ clean $drive.path }}, type: DirectoryOrCreate}
        {{- end }}
