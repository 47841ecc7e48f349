{{- define "ucmd.monitoringLabels" -}}
{{ include "ucmd.labels" . }}
{{- range $name, $value := .Values.metrics.labels }}
{{ $name }}: {{ quote $value }}
{{- end }}
{{- end }}

{{- if .Values.metrics.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "ucmd.monitoringLabels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "ucmd.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      # The alerts expect this job, and a node's name outlasts its pods' addresses.
      relabelings:
        - {targetLabel: job, replacement: ucmd}
        - {targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
{{- end }}

{{- if .Values.metrics.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "ucmd.monitoringLabels" . | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yml" | nindent 2 }}
{{- end }}

{{- if .Values.metrics.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  labels: {{- include "ucmd.monitoringLabels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  ucmd.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
