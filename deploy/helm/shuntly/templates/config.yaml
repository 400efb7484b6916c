{{- if .Values.proxy.enabled }}
{{- $proxy := .Values.proxy }}
{{- if not (or .Values.nodes.enabled (regexMatch "(?m)^\\s*(servers|discover|embedded)\\b" $proxy.pool)) }}
{{- fail "with nodes.enabled=false, give `servers` or `discover` in proxy.pool" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "shuntly.name" . }}
  labels: {{- include "shuntly.labels" (list . "proxy") | nindent 4 }}
data:
  shuntly.toml: |
    admin = "{{ include "shuntly.host" . }}:9150"
    {{- if $proxy.routes }}
    routes = "routes.lua"
    {{- end }}
    {{- with $proxy.settings }}{{ trim . | nindent 4 }}{{ end }}

    [log]
    format = "json"

    [shutdown]
    delay = "{{ int $proxy.shutdownDelay }}s"

    [[listen]]
    address = "{{ include "shuntly.host" . }}:11211"
    {{- with $proxy.allow }}
    allow = {{ toJson . }}
    {{- end }}

    [pools.main]
    {{- if .Values.nodes.enabled }}
    discover = "dnssrv+{{ include "shuntly.srv" . }}"
    {{- end }}
    {{- with $proxy.pool }}{{ trim . | nindent 4 }}{{ end }}
    {{- with $proxy.tables }}{{ trim . | nindent 4 }}{{ end }}
  {{- with $proxy.routes }}
  routes.lua: {{ quote . }}
  {{- end }}
  {{- range $name, $source := $proxy.modules }}
  {{ $name }}: {{ quote $source }}
  {{- end }}
{{- end }}
