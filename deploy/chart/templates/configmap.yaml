{{- $settings := dict "dram" .Values.dram "store" .Values.stores "ssd" list }}
{{- range .Values.ssd }}
{{- $_ := set $settings "ssd" (append $settings.ssd (printf "%s:%s" (clean .path) .size)) }}
{{- end }}
{{- $_ := set $settings "socket" (include "ucmd.socket" .) }}
{{- $_ := set $settings "socket_group" (int64 .Values.socket.group | toString) }}
{{- $_ := set $settings "metrics" (printf "0.0.0.0:%d" (int64 .Values.metrics.port)) }}
{{- range $key, $value := .Values.settings }}
{{- if hasKey $settings ($key | replace "-" "_") }}
{{- fail (printf "settings.%s is set by the chart; use dram, ssd, stores, socket or metrics" $key) }}
{{- end }}
{{- $_ := set $settings $key $value }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "ucmd.labels" . | nindent 4 }}
data:
  ucmd.toml: |
    {{- range $key, $value := $settings }}
    {{ $key }} = {{ toRawJson $value }}
    {{- end }}
