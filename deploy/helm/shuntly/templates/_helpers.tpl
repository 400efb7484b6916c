{{/* Short enough for "-nodes" and the hash that a StatefulSet adds to its Pods' labels. */}}
{{- define "shuntly.name" -}}
{{- ternary .Release.Name (printf "%s-shuntly" .Release.Name) (contains "shuntly" .Release.Name) | trunc 46 | trimSuffix "-" -}}
{{- end -}}

{{- define "shuntly.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}

{{- define "shuntly.srv" -}}
_memcache._tcp.{{ include "shuntly.name" . }}-nodes.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}.
{{- end -}}

{{- define "shuntly.host" -}}
{{- $host := .Values.listenHost | default "::" -}}
{{ ternary (printf "[%s]" $host) $host (contains ":" $host) }}
{{- end -}}

{{/* Parallel ignores minReadySeconds. But a live StatefulSet refuses a new policy, so it keeps its own. */}}
{{- define "shuntly.nodesPolicy" -}}
{{- $live := lookup "apps/v1" "StatefulSet" .Release.Namespace (printf "%s-nodes" (include "shuntly.name" .)) -}}
{{ dig "spec" "podManagementPolicy" "OrderedReady" $live }}
{{- end -}}

{{/* The seconds for which a new node waits to be refilled, or nothing. */}}
{{- define "shuntly.refillSeconds" -}}
{{- $hasReplicas := regexMatch "(?m)^\\s*replicas\\s*=\\s*[2-8]" (.Values.proxy.pool | default "") -}}
{{- if and .Values.proxy.enabled .Values.nodes.enabled (eq .Values.nodes.engine "memcached") $hasReplicas -}}
{{ int .Values.nodes.refillSeconds | default "" }}
{{- end -}}
{{- end -}}

{{/* This and the next two take a list: the chart's context and "proxy" or "nodes". */}}
{{- define "shuntly.selector" -}}
app.kubernetes.io/name: shuntly
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "shuntly.labels" -}}
{{ include "shuntly.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{- define "shuntly.pod" -}}
{{- $values := (first .).Values -}}
automountServiceAccountToken: false
# A Service named shuntly would otherwise fill the Pod with SHUNTLY_* variables.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: { type: RuntimeDefault }
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "shuntly.selector" . | nindent 8 }}
imagePullSecrets: {{ toJson $values.imagePullSecrets }}
{{ pick (get $values (last .)) "nodeSelector" "tolerations" "affinity" | toYaml }}
{{- end -}}

{{- define "shuntly.confined" -}}
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities: { drop: [ALL] }
{{- end -}}
