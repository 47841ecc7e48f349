{{- define "ucmd.selector" -}}
app.kubernetes.io/name: ucmd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "ucmd.labels" -}}
{{ include "ucmd.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "ucmd.image" -}}
image: {{ printf "%s:%v" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "ucmd.socket" -}}
{{ clean .Values.socket.directory }}/ucmd.sock
{{- end }}

{{- define "ucmd.unprivileged" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
runAsNonRoot: true
capabilities: {drop: [ALL]}
{{- end }}

{{/* As to ucmd, 8G and 8Gi are the same. */}}
{{- define "ucmd.mebibytes" -}}
{{ mul (regexFind "^[0-9]+" . | atoi) (get (dict "M" 1 "G" 1024 "T" 1048576) (regexFind "[MGT]" .)) }}
{{- end }}

{{/* The arena, its tables, the index of the drives, and the daemon's processes. */}}
{{- define "ucmd.memory" -}}
{{- $dram := include "ucmd.mebibytes" .Values.dram | atoi }}
{{- $needed := add $dram (div $dram 16) 512 }}
{{- range .Values.ssd }}
{{- $needed = add $needed 128 (div (include "ucmd.mebibytes" .size | atoi) 1024) }}
{{- end }}
{{- $needed = add $needed (mul 256 (len .Values.stores)) }}
{{- $limit := $needed }}
{{- with .Values.memoryLimit }}{{ $limit = include "ucmd.mebibytes" . | atoi }}{{ end }}
{{- if lt (int64 $limit) $needed }}
{{- fail (printf "memoryLimit %s is less than the %dMi that dram, ssd and stores need" .Values.memoryLimit $needed) }}
{{- end }}
{{- $limit }}Mi
{{- end }}
